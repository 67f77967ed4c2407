//! Submits jobs to Kubernetes. All that their pods need goes through the store.

mod examine;
mod images;
mod parcel;
mod tail;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use oarlock_backends::kubernetes::{Api, Manifests, job_name, shares, yaml};
use oarlock_os::off_loop;
use oarlock_store::{Owner, Run, Store};
use oarlock_types::{Blob, Heritage, Installation, KubernetesProfile, Place, Queued};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, watch};

pub(crate) use self::parcel::Parcel;
use self::tail::Tail;
use super::{Cargo, Errand, Escort, Handed, Seat};
use crate::Error;
use crate::display::Live;
use crate::supervisor::Interrupt;

/// In a job's locker, it says that the user has run out of patience with its ranks.
pub(crate) const HURRY: &str = "hurry";
const QUOTA_PAUSE: Duration = Duration::from_secs(2);
/// A volume at one of these would hide the image's own programs.
const SYSTEM: [&str; 8] = ["/", "/bin", "/etc", "/lib", "/opt", "/usr", "/usr/local", "/var"];

pub(crate) struct Submitter {
    name: String,
    profile: KubernetesProfile,
    installation: Installation,
    live: Rc<Live>,
    /// Where this is itself in a pod.
    heritage: Option<Heritage>,
    api: OnceCell<Api>,
    room: Arc<Semaphore>,
    /// How many submissions are under way.
    submitting: watch::Sender<usize>,
    runs: RefCell<HashMap<String, Rc<Shared>>>,
}

/// What one run's jobs have in common.
#[derive(Default)]
struct Shared {
    source: OnceCell<Blob>,
    /// By an `Image`'s id or a ready one's name.
    images: tokio::sync::Mutex<BTreeMap<String, String>>,
    /// The files that are in the store.
    files: RefCell<HashMap<PathBuf, Rc<OnceCell<()>>>>,
    tail: std::cell::OnceCell<Rc<Tail>>,
    told: Rc<RefCell<String>>,
}

/// A job's place among those that the cluster has of ours.
pub(crate) struct Lease {
    api: Api,
    name: String,
    job: String,
    tail: Rc<Tail>,
    _room: OwnedSemaphorePermit,
}

impl Lease {
    /// Its logs are in the store, so its objects can go. Otherwise they would when their time is up.
    pub(super) async fn end(self) {
        let (api, name) = (self.api, self.name);
        _ = tokio::join!(self.tail.finish(&self.job), off_loop(move || api.delete(&name)));
    }
}

impl Submitter {
    pub(super) fn new(
        name: String,
        profile: KubernetesProfile,
        installation: Installation,
        live: Rc<Live>,
    ) -> Rc<Self> {
        let (room, heritage) =
            (Arc::new(Semaphore::new(profile.max_jobs.max(1) as usize)), oarlock_store::heritage());
        let (api, submitting, runs) = Default::default();
        Rc::new(Self { name, profile, installation, live, heritage, api, room, submitting, runs })
    }

    fn shared(&self, run: &str) -> Rc<Shared> {
        self.runs.borrow_mut().entry(run.into()).or_default().clone()
    }

    pub(crate) fn forget(&self, run: &str) {
        self.runs.borrow_mut().remove(run);
    }

    async fn api(&self) -> std::io::Result<&Api> {
        let profile = self.profile.clone();
        self.api.get_or_try_init(|| off_loop(move || Api::of_profile(&profile))).await
    }

    pub(crate) fn root(&self) -> Result<PathBuf, Error> {
        self.heritage.as_ref().map_or_else(|| Ok(oarlock_store::project_root()?), |it| Ok(it.root.clone()))
    }

    /// Why the pods could not use the store.
    fn unshared(&self, store: &Store) -> Option<String> {
        let Place::Directory(root) = &store.location.place else { return None };
        (!shares(&self.profile, root)).then(|| {
            format!(
                "pods cannot see the store {}; set `store` in the profile or OARLOCK_STORE to s3://BUCKET/PREFIX, or \
                mount a shared volume at that path in the profile's `container`",
                root.display()
            )
        })
    }

    /// The project's files as they were at the run's first job.
    pub(crate) async fn source(&self, run: &Run) -> Result<Blob, Error> {
        if let Some(source) = self.heritage.as_ref().and_then(|it| it.source.clone()) {
            return Ok(source);
        }
        let (root, most, theirs) = (self.root()?, self.profile.max_source, run.clone());
        let pack = move || {
            let archive = oarlock_image::source::pack(&root, &theirs.store.location.local, most)?;
            theirs.store.keep(&Owner(theirs.id.id.clone()), &archive)
        };
        Ok(self.shared(&run.id.id).source.get_or_try_init(|| off_loop(pack)).await?.clone())
    }

    /// Where the pods unpack the project, unless they share it.
    fn source_at(&self) -> Result<Option<PathBuf>, Error> {
        match self.root()? {
            root if shares(&self.profile, &root) => Ok(None),
            root if SYSTEM.iter().any(|system| root == Path::new(system)) => Err(Error::Refused(format!(
                "the project's root is {}; move the project into a directory of its own",
                root.display()
            ))),
            root => Ok(Some(root)),
        }
    }

    /// The pods' first argument says where their parcel is, and the others where S3 is unless they know.
    fn manifests(&self, errand: &Errand, name: &str) -> Result<Vec<Value>, Error> {
        let (store, source_at) = (&errand.run.store, self.source_at()?);
        let mut args = vec![format!("--run={}", errand.run.name()), format!("--job={name}")];
        args.extend(errand.export.map(|_| "--export".into()));
        if store.is_remote() {
            let known = ["endpoint", "region"].into_iter().zip(oarlock_store::s3_whereabouts()?);
            args.extend(known.filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))));
        }
        let manifests = Manifests {
            profile: &self.profile,
            needs: &errand.needs,
            name,
            run: &errand.run.id.id,
            args: &args,
            store: &store.location,
            source_at: source_at.as_deref(),
        };
        match (self.unshared(store), errand.export) {
            (Some(problem), _) => Err(problem),
            (None, Some(operator)) => manifests.for_operator(operator).map(|resource| vec![resource]),
            (None, None) => manifests.objects(),
        }
        .map_err(Error::Refused)
    }

    /// Stores all that the job's pods need.
    async fn send(&self, errand: Errand, name: &str, api: Option<&Api>) -> Result<(), Error> {
        let (shared, parcels) = (self.shared(&errand.run.id.id), errand.run.parcels(errand.export.is_some()));
        let source = async {
            if self.source_at()?.is_some() { self.source(&errand.run).await.map(Some) } else { Ok(None) }
        };
        let files = errand.files.iter().map(async |file| {
            let (once, parcels, file) = (
                shared.files.borrow_mut().entry(file.clone()).or_default().clone(),
                parcels.clone(),
                file.clone(),
            );
            once.get_or_try_init(|| off_loop(move || parcel::send_file(&parcels, &file))).await?;
            Ok(())
        });
        let (source, _) = tokio::try_join!(source, futures_util::future::try_join_all(files))?;
        let mut profile = self.profile.clone();
        profile.namespace = api.map(|api| api.namespace.clone());
        profile.image.get_or_insert(errand.needs.image.clone());
        let mut images = self.heritage.as_ref().map(|it| it.images.clone()).unwrap_or_default();
        images.extend(shared.images.lock().await.clone());
        let (profile_name, server, root) =
            (self.name.clone(), api.map(|api| api.server.clone()), self.root()?);
        let (parcel, name) = (
            Parcel::new(errand, Heritage { profile_name, profile, server, root, source, images }),
            name.to_owned(),
        );
        Ok(off_loop(move || parcels.create(&name, &parcel)).await.map(drop)?)
    }

    async fn submit(
        &self,
        errand: Errand,
        room: OwnedSemaphorePermit,
        stop: &mut impl AsyncFnMut() -> Interrupt,
    ) -> Result<Option<(Seat, Option<Lease>)>, Error> {
        let (run, job, task) = (errand.run.clone(), errand.job.clone(), errand.needs.name.clone());
        let name = job_name(&task, &job, errand.generation);
        let objects = self.manifests(&errand, &name)?;
        if errand.is_preview {
            if errand.export.is_some() {
                self.send(errand, &name, None).await?;
            } else if let Some(root) = self.source_at()? {
                let (store, most) = (run.store.location.local.clone(), self.profile.max_source);
                off_loop(move || oarlock_image::source::pack(&root, &store, most)).await?;
            }
            return Ok(Some((Seat::Preview(Some(yaml(&objects).map_err(Error::Refused)?)), None)));
        }
        let shown = match &errand.cargo {
            Cargo::Task(commission) => Some(tail::Shown::new(&commission.spec, &commission.prefix)),
            Cargo::Launch(_, spec) => Some(tail::Shown::new(spec, "")),
            Cargo::Drive => None,
        };
        let (api, shared) = (self.api().await?.clone(), self.shared(&run.id.id));
        self.send(errand, &name, Some(&api)).await?;
        let created = loop {
            let (api, name, objects) = (api.clone(), name.clone(), objects.clone());
            match off_loop(move || api.create(&name, objects)).await {
                Err(error) if error.to_string().contains("exceeded quota") => {
                    if shared.told.replace("quota".into()) != "quota" {
                        self.live.say(format!("{task} waits: {error}"));
                    }
                    if tokio::time::timeout(QUOTA_PAUSE, stop()).await.is_ok() || self.room.is_closed() {
                        return Ok(None);
                    }
                }
                created => break created,
            }
        };
        let place = created.map_err(|error| {
            let needs_role = self.heritage.is_some() && error.kind() == std::io::ErrorKind::PermissionDenied;
            let hint = if needs_role { examine::POD_ACCOUNT } else { "" };
            Error::Refused(format!("{error}\n{hint}").trim_end().into())
        })?;
        let (tail, place) =
            (shared.tail.get_or_init(|| Tail::new(&run, self.live.clone())), Queued::Kubernetes(place));
        if shown.is_none_or(|shown| tail.add(&job, shown)) {
            self.live.say(format!("{task} is {place}"));
        }
        Ok(Some((Seat::Queue(place), Some(Lease { api, name, job, tail: tail.clone(), _room: room }))))
    }

    pub(super) async fn hand_over(
        &self,
        errand: Errand,
        interrupts: &mut UnboundedReceiver<Interrupt>,
    ) -> Result<Option<Handed>, Error> {
        let mut stop = async || loop {
            match interrupts.recv().await {
                Some(Interrupt::Warn) => {}
                Some(interrupt) => return interrupt,
                None => std::future::pending().await,
            }
        };
        let room = tokio::select! {
            biased;
            _ = stop() => None,
            room = self.room.clone().acquire_owned() => room.ok(),
        };
        let Some(room) = room else { return Ok(None) };
        let (told, task) = (self.shared(&errand.run.id.id).told.clone(), errand.needs.name.clone());
        self.submitting.send_modify(|count| *count += 1);
        let submitted = self.submit(errand, room, &mut stop).await;
        self.submitting.send_modify(|count| *count -= 1);
        let refusal = |error| Error::Refused(format!("{task} cannot run on {}: {error}", self.name));
        let Some((seat, lease)) = submitted.map_err(refusal)? else { return Ok(None) };
        let interrupt = futures_util::FutureExt::now_or_never(stop());
        Ok(Some(Handed { seat, escort: Escort::Pods(lease.map(Box::new)), told, interrupt }))
    }

    pub(super) async fn fall_still(&self) {
        self.room.close();
        self.submitting.subscribe().wait_for(|count| *count == 0).await.ok();
    }
}
