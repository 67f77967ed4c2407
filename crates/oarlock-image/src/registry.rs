//! Registries, with the logins that Docker has.

use std::io;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::{OciDescriptor, OciImageManifest, OciManifest};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use sha2::{Digest, Sha256};
use tokio_util::io::ReaderStream;

use crate::layer::{self, Layer};

/// In an image's name, and in Docker's settings.
const DOCKER_HUB: (&str, &str) = ("docker.io", "https://index.docker.io/v1/");

/// One image, or the place for one.
pub(crate) struct Remote {
    pub(crate) name: Reference,
    client: Client,
    login: RegistryAuth,
}

/// As for Docker, it needs no TLS.
pub(crate) fn is_loopback(name: &Reference) -> bool {
    ["localhost", "127.0.0.1"].contains(&name.registry().split(':').next().unwrap_or_default())
}

fn login(registry: &str) -> io::Result<RegistryAuth> {
    match docker_credential::get_credential(if registry == DOCKER_HUB.0 { DOCKER_HUB.1 } else { registry }) {
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(RegistryAuth::Basic(user, password)),
        // Azure's registry, which gives these, takes one as this user's password.
        Ok(DockerCredential::IdentityToken(token)) => {
            Ok(RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token))
        }
        Err(CredentialRetrievalError::HelperFailure { helper, stdout, stderr })
            if !stdout.contains("not found") =>
        {
            Err(io::Error::other(format!(
                "{helper} gave no login for {registry}: {}",
                (stdout + &stderr).trim()
            )))
        }
        Err(
            CredentialRetrievalError::HelperCommunicationError
            | CredentialRetrievalError::MalformedHelperResponse,
        ) => Err(io::Error::other(format!(
            "the credential helper that Docker's config.json names for {registry} is missing or does not answer"
        ))),
        Err(_) => Ok(RegistryAuth::Anonymous),
    }
}

fn is_absence(error: &OciDistributionError) -> bool {
    match error {
        OciDistributionError::RegistryError { envelope, .. } => envelope.errors.iter().any(|each| {
            matches!(
                each.code,
                OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound
            )
        }),
        OciDistributionError::ImageManifestNotFoundError(_)
        | OciDistributionError::ServerError { code: 404, .. } => true,
        _ => false,
    }
}

impl Remote {
    pub(crate) fn new(name: &str) -> io::Result<Self> {
        let name: Reference = name
            .parse()
            .map_err(|error| io::Error::other(format!("{name:?} is not an image's name: {error}")))?;
        let config = ClientConfig {
            protocol: if is_loopback(&name) { ClientProtocol::Http } else { ClientProtocol::Https },
            // Not every registry takes chunks.
            use_monolithic_push: true,
            connect_timeout: Some(Duration::from_secs(10)),
            ..ClientConfig::default()
        };
        Ok(Self {
            client: Client::try_from(config)
                .map_err(|error| io::Error::other(oarlock_types::innermost(&error)))?,
            login: login(name.registry())?,
            name,
        })
    }

    fn explain(&self, error: OciDistributionError) -> io::Error {
        let cause = oarlock_types::innermost(&error);
        let is_refusal = ["authorized", "denied", "authentication", "code: 401", "code: 403"]
            .iter()
            .any(|word| cause.to_lowercase().contains(word));
        let hint =
            if is_refusal { format!("; try `docker login {}`", self.name.registry()) } else { String::new() };
        let kind = if is_refusal { io::ErrorKind::PermissionDenied } else { io::ErrorKind::Other };
        io::Error::new(kind, format!("{}: {}{hint}", self.name, cause.trim_end()))
    }

    /// Its name with its digest, or `None` if the registry has no such image.
    async fn pinned(&self) -> io::Result<Option<String>> {
        if self.name.digest().is_some() {
            return Ok(Some(self.name.whole()));
        }
        match self.client.fetch_manifest_digest(&self.name, &self.login).await {
            Ok(digest) => Ok(Some(format!("{}@{digest}", self.name))),
            Err(error) if is_absence(&error) => Ok(None),
            Err(error) => Err(self.explain(error)),
        }
    }

    /// The same, for one of ours. Some registries deny all knowledge of a repository before its first push.
    pub(crate) async fn pushed(&self) -> io::Result<Option<String>> {
        self.pinned()
            .await
            .or_else(|error| (error.kind() == io::ErrorKind::PermissionDenied).then_some(None).ok_or(error))
    }

    /// For this machine's processor.
    pub(crate) async fn describe(&self) -> io::Result<(OciImageManifest, serde_json::Value)> {
        let pulled = self.client.pull_manifest_and_config(&self.name, &self.login).await;
        let (manifest, _, config) = pulled.map_err(|error| self.explain(error))?;
        Ok((manifest, serde_json::from_str(&config)?))
    }

    /// A token may run out during a build.
    async fn log_in(&self) -> io::Result<()> {
        let asked = self.client.auth(&self.name, &self.login, RegistryOperation::Push).await;
        asked.map(drop).map_err(|error| self.explain(error))
    }

    async fn lacks(&self, digest: &str) -> io::Result<bool> {
        self.log_in().await?;
        Ok(!self.client.blob_exists(&self.name, digest).await.unwrap_or_default())
    }

    /// Within one registry nothing is copied.
    pub(crate) async fn take_from(&self, base: &Self, blob: &OciDescriptor) -> io::Result<()> {
        let is_near = base.name.registry() == self.name.registry();
        if !self.lacks(&blob.digest).await?
            || (is_near && self.client.mount_blob(&self.name, &base.name, &blob.digest).await.is_ok())
        {
            return Ok(());
        }
        let bytes =
            base.client.pull_blob_stream(&base.name, blob).await.map_err(|error| base.explain(error))?;
        let (bytes, size) = (bytes.map_err(Into::into), Some(blob.size as u64));
        let pushed = self.client.push_blob_stream(&self.name, bytes, &blob.digest, size).await;
        pushed.map(drop).map_err(|error| self.explain(error))
    }

    /// Returns its size.
    pub(crate) async fn push_layer(&self, layer: &Layer) -> io::Result<u64> {
        let size = layer.file.as_file().metadata()?.len();
        if self.lacks(&layer.digest).await? {
            let bytes = ReaderStream::with_capacity(tokio::fs::File::from_std(layer.file.reopen()?), 1 << 20);
            let pushed = self.client.push_blob_stream(
                &self.name,
                bytes.map_err(Into::into),
                &layer.digest,
                Some(size),
            );
            pushed.await.map_err(|error| self.explain(error))?;
        }
        Ok(size)
    }

    /// Returns their digest.
    pub(crate) async fn push_bytes(&self, bytes: Vec<u8>) -> io::Result<String> {
        let digest = layer::digest(Sha256::new_with_prefix(&bytes));
        self.log_in().await?;
        self.client.push_blob(&self.name, bytes, &digest).await.map_err(|error| self.explain(error))?;
        Ok(digest)
    }

    pub(crate) async fn push_manifest(&self, manifest: OciImageManifest) -> io::Result<()> {
        let pushed = self.client.push_manifest(&self.name, &OciManifest::Image(manifest)).await;
        pushed.map(drop).map_err(|error| self.explain(error))
    }
}

/// The image's name with the digest that it has now.
pub async fn pin(name: &str) -> io::Result<String> {
    let missing = || io::Error::new(io::ErrorKind::NotFound, format!("the registry has no image {name}"));
    Remote::new(name)?.pinned().await?.ok_or_else(missing)
}

/// By the empty JSON object, which no image refers to.
pub async fn check_push(registry: &str) -> io::Result<()> {
    Remote::new(&crate::build::repository(registry))?.push_bytes(b"{}".into()).await.map(drop)
}
