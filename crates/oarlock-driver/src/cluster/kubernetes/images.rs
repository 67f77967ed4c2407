//! The image that a job runs in. Each is looked up once in a run.

use oarlock_image::Builder;
use oarlock_os::off_loop;
use oarlock_types::{Image, Recipe};

use super::Submitter;
use crate::Error;

impl Submitter {
    /// With `wants_digest`, a ready image's name has that too, if its registry tells.
    pub(crate) async fn image(
        &self,
        run: &str,
        image: Option<Image>,
        wants_digest: bool,
        may_build: bool,
    ) -> Result<String, Error> {
        let none = || {
            let remedy = "give the task image=oarlock.Image(...), or set `image` in the profile";
            Error::Refused(format!("it needs a container image; {remedy}"))
        };
        let image = image.or(self.profile.image.clone().map(Image::Ready)).ok_or_else(none)?;
        let key = match &image {
            Image::Ready(name) if !wants_digest => return Ok(name.clone()),
            Image::Ready(name) => name.clone(),
            Image::Recipe(recipe) => recipe.id.clone(),
        };
        let shared = self.shared(run);
        let mut known = shared.images.lock().await;
        if let Some(name) = known.get(&key).or_else(|| self.heritage.as_ref()?.images.get(&key)) {
            return Ok(name.clone());
        }
        let name = match image {
            Image::Ready(name) => oarlock_image::pin(&name).await.unwrap_or_else(|error| {
                self.live.say(format!("no result is cached for an image whose digest is not known: {error}"));
                name
            }),
            Image::Recipe(recipe) => self.build(*recipe, may_build).await?,
        };
        Ok(known.entry(key).or_insert(name).clone())
    }

    async fn build(&self, recipe: Recipe, may_build: bool) -> Result<String, Error> {
        let none =
            || Error::Refused("an Image needs a registry; set `registry` in the profile or the Image".into());
        let registry = recipe.registry.clone().or(self.profile.registry.clone()).ok_or_else(none)?;
        let (installation, (news, mut heard)) =
            (self.installation.clone(), tokio::sync::mpsc::unbounded_channel());
        let building = off_loop(move || {
            let say = |message| _ = news.send(message);
            let builder =
                Builder { recipe: &recipe, registry: &registry, installation: &installation, say: &say };
            oarlock_os::block_on(builder.resolve(may_build))?
        });
        let telling = async {
            while let Some(message) = heard.recv().await {
                self.live.say(message);
            }
        };
        tokio::join!(building, telling)
            .0
            .map_err(|error| Error::Refused(format!("its image cannot be built: {error}")))
    }
}
