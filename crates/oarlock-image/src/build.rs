//! Finds an `Image` in its registry, or builds and pushes it.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use oarlock_types::{Installation, Recipe, size, variables};
use oci_client::manifest::{self, OciDescriptor, OciImageManifest};
use serde_json::{Value, json};

use crate::layer::Layer;
use crate::packages::{self, Installer, PREFIX};
use crate::registry::{Remote, pin};

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(crate) fn repository(registry: &str) -> String {
    format!("{}/oarlock", registry.trim_end_matches('/'))
}

fn base(recipe: &Recipe) -> String {
    match (&recipe.base, &recipe.cuda) {
        (Some(base), _) => base.clone(),
        (None, Some(cuda)) => {
            let numbers: Vec<u32> = cuda.split('.').flat_map(str::parse).chain([0, 0]).take(3).collect();
            let ubuntu = if numbers[..] >= [12, 6][..] { "24.04" } else { "22.04" };
            let version = numbers.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
            format!("docker.io/nvidia/cuda:{version}-runtime-ubuntu{ubuntu}")
        }
        (None, None) => format!("docker.io/library/python:{}-slim", recipe.python),
    }
}

/// The base's, with ours on top.
fn variables(recipe: &Recipe, of_base: &Value) -> Vec<String> {
    let pairs = of_base.as_array().into_iter().flatten().filter_map(|each| each.as_str()?.split_once('='));
    let mut all: BTreeMap<String, String> = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    all.entry("PATH".into()).or_insert(USUAL_PATH.into());
    all.extend(recipe.env.clone());
    let site = packages::site(recipe);
    for (name, first) in [("PATH", format!("{site}/bin:{PREFIX}/python/bin")), ("PYTHONPATH", site)] {
        all.entry(name.into()).and_modify(|rest| *rest = format!("{first}:{rest}")).or_insert(first);
    }
    // Python reads `.pth` files there, and not on `PYTHONPATH`.
    all.extend([("PYTHONUSERBASE".into(), PREFIX.into()), (variables::IMAGE.into(), recipe.id.clone())]);
    all.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
}

/// Its steps block between requests, so it wants a thread of its own.
pub struct Builder<'a> {
    pub recipe: &'a Recipe,
    pub registry: &'a str,
    pub installation: &'a Installation,
    pub say: &'a dyn Fn(String),
}

impl Builder<'_> {
    /// The image's name, with its digest unless it is yet to be built and `may_build` is false.
    pub async fn resolve(&self, may_build: bool) -> io::Result<String> {
        let Recipe { apt, id, .. } = self.recipe;
        let installer = Installer { recipe: self.recipe, installation: self.installation };
        // The default bases are pushed anew every few weeks, which is no reason to lose a cache or a resume.
        let base = if let Some(own) = &self.recipe.base { pin(own).await? } else { base(self.recipe) };
        let (own, base_id) = (installer.digest()?, (base.rsplit('@').next(), std::env::consts::ARCH));
        let named_for = |content: Value| {
            let tag = blake3::hash(content.to_string().as_bytes()).to_hex();
            Remote::new(&format!("{}:{tag:.24}", repository(self.registry)))
        };
        let target = named_for(json!([base_id, id, own.to_string()]))?;
        match target.pushed().await? {
            Some(found) => return Ok(found),
            None if !may_build => return Ok(target.name.whole()),
            None => (self.say)(format!("building {}", target.name)),
        }
        let mut lower = Remote::new(&pin(&base).await?)?;
        let (_, original) = lower.describe().await?;
        if !apt.is_empty() {
            let with_apt = named_for(json!([base_id, apt]))?;
            if with_apt.pushed().await?.is_none() {
                crate::apt::build(&lower, apt, &with_apt)?;
            }
            lower = with_apt;
        }
        self.stack(&lower, &installer, &target, &original["config"]["User"]).await?;
        pin(&target.name.whole()).await
    }

    async fn stack(
        &self,
        base: &Remote,
        installer: &Installer<'_>,
        target: &Remote,
        user: &Value,
    ) -> io::Result<()> {
        let (OciImageManifest { mut layers, .. }, mut config) = base.describe().await?;
        let unfit = || io::Error::other(format!("{} is not a container image", base.name));
        let mut diff_ids = config["rootfs"]["diff_ids"].as_array().cloned().ok_or_else(unfit)?;
        // A registry that refuses does so before the long installation.
        for layer in &mut layers {
            target.take_from(base, layer).await?;
            // The same bytes, by the name that an OCI manifest has for them.
            if layer.media_type == manifest::IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE {
                layer.media_type = manifest::IMAGE_LAYER_GZIP_MEDIA_TYPE.into();
            }
        }
        type Fill<'a> = fn(&Installer<'a>, &Path) -> io::Result<()>;
        let steps: [(&str, Fill<'_>); 3] = [
            ("Python", Installer::python),
            ("packages", Installer::packages),
            ("Oarlock", Installer::oarlock),
        ];
        for (what, fill) in steps.into_iter().skip(usize::from(self.recipe.cuda.is_none())) {
            let root = tempfile::tempdir()?;
            fill(installer, root.path())?;
            let layer = Layer::of(root.path())?;
            drop(root);
            let bytes = target.push_layer(&layer).await?;
            (self.say)(format!("pushed the layer of {what}, {}", size::brief(bytes)));
            let media_type = manifest::IMAGE_LAYER_GZIP_MEDIA_TYPE.into();
            layers.push(OciDescriptor {
                media_type,
                digest: layer.digest,
                size: bytes as i64,
                ..Default::default()
            });
            diff_ids.push(layer.diff_id.into());
            if let Some(history) = config.get_mut("history").and_then(Value::as_array_mut) {
                history.push(json!({"comment": what}));
            }
        }
        config["rootfs"]["diff_ids"] = diff_ids.into();
        config["config"]["Env"] = variables(self.recipe, &config["config"]["Env"]).into();
        config["config"]["User"] = user.as_str().unwrap_or_default().into();
        let config = serde_json::to_vec(&config)?;
        let (media_type, size) = (manifest::IMAGE_CONFIG_MEDIA_TYPE.into(), config.len() as i64);
        let config = OciDescriptor {
            media_type,
            size,
            digest: target.push_bytes(config).await?,
            ..Default::default()
        };
        let media_type = Some(manifest::OCI_IMAGE_MEDIA_TYPE.into());
        target.push_manifest(OciImageManifest { media_type, config, layers, ..Default::default() }).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuda_picks_a_base_of_nvidia_s() {
        let of = |cuda: Option<&str>| {
            let recipe =
                json!({"id": "", "packages": [], "apt": [], "python": "3.12", "env": {}, "cuda": cuda});
            base(&serde_json::from_value(recipe).unwrap())
        };
        assert_eq!(of(None), "docker.io/library/python:3.12-slim");
        assert_eq!(of(Some("12.4.1")), "docker.io/nvidia/cuda:12.4.1-runtime-ubuntu22.04");
        assert_eq!(of(Some("12.8")), "docker.io/nvidia/cuda:12.8.0-runtime-ubuntu24.04");
        assert_eq!(of(Some("13")), "docker.io/nvidia/cuda:13.0.0-runtime-ubuntu24.04");
    }
}
