//! The cluster that a profile names, and what it means for a job's size and its key.

use std::path::Path;
use std::time::Duration;

use oarlock_backends::Needs;
use oarlock_backends::kubernetes::shares;
use oarlock_backends::slurm::Allocation;
use oarlock_store::{Backend, Profile, uses};
use oarlock_types::{KubernetesProfile, SlurmProfile, variables};

use super::slurm::SlurmVenue;

#[derive(Clone)]
pub enum Venue {
    Slurm(Box<SlurmVenue>),
    /// With the profile's name.
    Kubernetes(String, Box<KubernetesProfile>),
}

impl Venue {
    /// `None` where jobs run on this machine.
    pub fn of(chosen: &Profile) -> Option<Self> {
        let (name, allocation) = (chosen.name.clone().unwrap_or("slurm".into()), Allocation::here());
        let is_implied = chosen.name.is_none()
            && allocation.as_ref().is_some_and(Allocation::reaches_further)
            && std::env::var_os(variables::CONTEXT).is_none();
        let mut profile = match &chosen.backend {
            Backend::Kubernetes(profile) => return Some(Self::Kubernetes(name, profile.clone())),
            Backend::Slurm(profile) => (**profile).clone(),
            Backend::Local => is_implied.then(SlurmProfile::default)?,
        };
        profile.gpus = allocation.as_ref().map(Allocation::gpus_per_node).or(profile.gpus);
        Some(Self::Slurm(SlurmVenue { name, profile, allocation }.into()))
    }

    fn slurm(&self) -> Option<&SlurmVenue> {
        if let Self::Slurm(venue) = self { Some(venue) } else { None }
    }

    /// The part of a Slurm cluster that the user holds.
    pub fn allocation(&self) -> Option<&Allocation> {
        self.slurm()?.allocation.as_ref()
    }

    /// Its jobs wait in the queue, and need nothing of this machine once they are there.
    pub fn queues(&self) -> bool {
        self.allocation().is_none()
    }

    /// Its nodes see this machine's files and get its variables.
    pub(crate) fn is_near(&self) -> bool {
        self.slurm().is_some()
    }

    pub(crate) fn sees(&self, path: &Path) -> bool {
        if let Self::Kubernetes(_, profile) = self { shares(profile, path) } else { true }
    }

    /// Those that the profile sets in a pod.
    pub(crate) fn variables(&self) -> Vec<serde_json::Value> {
        let Self::Kubernetes(_, profile) = self else { return Vec::new() };
        let all = profile.container.get("env").and_then(|env| env.as_array()).into_iter().flatten();
        all.map(|each| each["name"].clone()).filter(|name| name.is_string()).collect()
    }

    /// For each node of a gang that asks for none.
    pub fn gpus(&self) -> Option<u32> {
        match self {
            Self::Slurm(venue) => venue.profile.gpus,
            Self::Kubernetes(_, profile) => profile.gpus,
        }
    }

    pub fn grace(&self) -> Option<Duration> {
        match self {
            Self::Slurm(venue) => venue.profile.grace,
            Self::Kubernetes(_, profile) => Duration::try_from_secs_f64(profile.grace).ok(),
        }
    }

    /// Ranks get another Python than the caller's.
    pub(crate) fn has_own_python(&self) -> bool {
        self.slurm().is_none_or(SlurmVenue::has_own_python)
    }

    /// The nodes may have modules and programs that this machine lacks.
    pub fn has_own_programs(&self) -> bool {
        self.slurm().is_none_or(|venue| venue.has_own_python() || !venue.profile.setup.is_empty())
    }

    /// That of the pods' Python, if it is on a volume and not in their image.
    pub(crate) fn mounted_environment(&self) -> Option<&Path> {
        let Self::Kubernetes(_, profile) = self else { return None };
        Path::new(&profile.python).ancestors().nth(2).filter(|prefix| shares(profile, prefix))
    }

    /// For the cache's key: what the nodes may have otherwise than this machine, if anything.
    pub(crate) fn environment(&self) -> Option<String> {
        let all = match self {
            Self::Slurm(venue) => venue.environment()?,
            Self::Kubernetes(_, profile) => {
                let of_container = ["env", "envFrom", "volumeMounts"].map(|key| profile.container.get(key));
                let libraries = self.mounted_environment().map(uses::installed_in);
                serde_json::json!([profile.python, libraries, of_container, profile.pod.get("volumes")])
                    .to_string()
            }
        };
        Some(blake3::hash(all.as_bytes()).to_hex()[..32].into())
    }

    /// For the cache's key: all that is known of the GPUs that a job will get.
    pub(crate) fn gpu_words(&self, needs: &Needs) -> String {
        let (backend, words) = match self {
            Self::Slurm(venue) => {
                let SlurmProfile { gpu_type, constraint, partition, .. } = venue.profile.clone();
                ("Slurm", [needs.gpu_type.clone().or(gpu_type), constraint, partition])
            }
            Self::Kubernetes(_, profile) => {
                let [selector, affinity] =
                    ["nodeSelector", "affinity"].map(|key| Some(profile.pod.get(key)?.to_string()));
                ("Kubernetes", [needs.gpu_type.clone(), selector, affinity])
            }
        };
        words.into_iter().flatten().fold(format!("GPU on {backend}"), |text, word| format!("{text} {word}"))
    }
}
