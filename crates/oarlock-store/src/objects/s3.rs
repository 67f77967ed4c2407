use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use oarlock_types::innermost;
use object_store::aws::{AmazonS3, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{
    BackoffConfig, ClientConfigKey, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    RetryConfig, WriteMultipart,
};
use tokio::runtime::Runtime;

use super::growing::{Appender, segment};
use super::{Listed, Objects, Progress, absent_is_none, aws};

const PART: u64 = 8 << 20;
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

static RUNTIME: LazyLock<io::Result<Runtime>> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build());

#[derive(Clone)]
pub(crate) struct Bucket {
    client: AmazonS3,
    name: String,
    prefix: String,
    progress: Arc<Progress>,
}

impl Bucket {
    /// An `impatient` client gives up on an unreachable server at once, as suits a first contact.
    pub(crate) fn open(
        name: &str,
        prefix: &str,
        progress: Arc<Progress>,
        impatient: bool,
    ) -> io::Result<Self> {
        let retry = match impatient {
            true => RetryConfig { max_retries: 2, ..RetryConfig::default() },
            false => RetryConfig {
                max_retries: 20,
                backoff: BackoffConfig::default(),
                retry_timeout: Duration::from_secs(180),
            },
        };
        // The default of 30 s would fail a part on a slow line.
        let timeout = AmazonS3ConfigKey::Client(ClientConfigKey::Timeout);
        let builder = aws::builder()?.with_bucket_name(name).with_retry(retry);
        let builder = if impatient || std::env::var_os("AWS_TIMEOUT").is_some() {
            builder
        } else {
            builder.with_config(timeout, "5m")
        };
        let client = builder
            .build()
            .map_err(|error| io::Error::other(format!("cannot use S3: {}", innermost(&error))))?;
        Ok(Self { client, name: name.into(), prefix: prefix.into(), progress })
    }

    pub(crate) fn below(&self, name: &str) -> Self {
        Self { prefix: format!("{}/{name}", self.prefix), ..self.clone() }
    }

    fn path(&self, key: &str) -> io::Result<Path> {
        Path::parse(format!("{}/{key}", self.prefix).trim_matches('/')).map_err(io::Error::other)
    }

    fn wait<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        runtime.block_on(request).map_err(|error| self.explain(&error))
    }

    /// The server's own words, or the innermost cause, in place of the whole chain.
    fn explain(&self, error: &object_store::Error) -> io::Error {
        let (whole, innermost) = (error.to_string(), innermost(error));
        let tagged = |tag| Some(whole.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0);
        let kind = match error {
            object_store::Error::NotFound { .. } if tagged("Code") != Some("NoSuchBucket") => {
                ErrorKind::NotFound
            }
            object_store::Error::AlreadyExists { .. } => ErrorKind::AlreadyExists,
            // Where the client looks for credentials when it has been given none.
            _ if whole.contains("/latest/api/token") => ErrorKind::PermissionDenied,
            _ => ErrorKind::Other,
        };
        let url =
            whole.split_once("Error performing").and_then(|(_, request)| request.split_whitespace().nth(1));
        let server =
            url.and_then(|url| url.split('/').nth(2)).map(|host| format!(" at {host}")).unwrap_or_default();
        let lacks =
            if kind == ErrorKind::PermissionDenied { " has no credentials, and found none" } else { "" };
        io::Error::new(
            kind,
            format!("s3://{}{lacks}{server}: {}", self.name, tagged("Message").unwrap_or(&innermost)),
        )
    }

    pub(crate) fn about(&self, key: &str) -> io::Result<Option<ObjectMeta>> {
        absent_is_none(self.wait(self.client.head(&self.path(key)?)))
    }

    /// Each object below `prefix`, with its name there.
    pub(crate) fn objects(&self, prefix: &str) -> io::Result<Vec<(String, ObjectMeta)>> {
        let prefix = self.path(prefix)?;
        let found: Vec<_> = self.wait(self.client.list(Some(&prefix)).try_collect())?;
        let name = |meta: &ObjectMeta| {
            meta.location.as_ref()[prefix.as_ref().len()..].trim_start_matches('/').to_owned()
        };
        Ok(found.into_iter().map(|meta| (name(&meta), meta)).collect())
    }

    pub(crate) fn upload(&self, key: &str, mut from: impl Read, size: u64) -> io::Result<()> {
        let (path, mut transfer) = (self.path(key)?, self.progress.begin(size));
        let part_size = PART.max(size.div_ceil(MOST_PARTS));
        let mut next_part = || {
            let mut part = Vec::with_capacity(part_size.min(size) as usize);
            from.by_ref().take(part_size).read_to_end(&mut part).map(|_| part)
        };
        if size <= part_size {
            return self.wait(self.client.put(&path, next_part()?.into())).map(drop);
        }
        let upload = self.wait(self.client.put_multipart(&path))?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_size as usize);
        let sent = (0..size.div_ceil(part_size)).try_for_each(|_| {
            let part = next_part()?;
            self.wait(async {
                upload.wait_for_capacity(PARTS_AT_ONCE).await.map(|()| upload.put(part.into()))
            })?;
            transfer.advance(part_size);
            io::Result::Ok(())
        });
        match sent {
            Ok(()) => self.wait(upload.finish()).map(drop),
            // Parts that are left behind are billed.
            Err(error) => self.wait(upload.abort()).and(Err(error)),
        }
    }

    /// Fails if the object is replaced meanwhile.
    pub(crate) fn download(&self, object: &ObjectMeta, to: &mut impl Write) -> io::Result<()> {
        let mut transfer = self.progress.begin(object.size);
        let parts =
            stream::iter((0..object.size).step_by(PART as usize)).map(|start| {
                let (client, path) = (self.client.clone(), object.location.clone());
                let range = Some((start..object.size.min(start + PART)).into());
                let options = GetOptions { range, if_match: object.e_tag.clone(), ..GetOptions::default() };
                async move {
                    tokio::spawn(async move { client.get_opts(&path, options).await?.bytes().await }).await?
                }
            });
        let mut parts = parts.buffered(PARTS_AT_ONCE);
        while let Some(part) = self.wait(parts.try_next())? {
            to.write_all(&part)?;
            transfer.advance(part.len() as u64);
        }
        Ok(())
    }
}

impl Objects for Bucket {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let path = self.path(key)?;
        absent_is_none(self.wait(async { Ok(self.client.get(&path).await?.bytes().await?.into()) }))
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        Ok(self.wait(self.client.get_range(&self.path(key)?, range))?.into())
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.wait(self.client.put(&self.path(key)?, bytes.to_vec().into())).map(drop)
    }

    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<bool> {
        match self.wait(self.client.put_opts(&self.path(key)?, bytes.to_vec().into(), PutMode::Create.into()))
        {
            // A request that was retried may have met its own first try.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Ok(self.get(key)?.as_deref() == Some(bytes))
            }
            created => created.map(|_| true),
        }
    }

    fn list(&self, prefix: &str) -> io::Result<Vec<Listed>> {
        let listed = |(name, meta): (String, ObjectMeta)| {
            let modified =
                Timestamp::from_millisecond(meta.last_modified.timestamp_millis()).unwrap_or_default();
            Listed { name, size: meta.size, modified }
        };
        Ok(self.objects(prefix)?.into_iter().map(listed).collect())
    }

    fn directories(&self, prefix: &str) -> io::Result<Vec<String>> {
        let found = self.wait(self.client.list_with_delimiter(Some(&self.path(prefix)?)))?;
        Ok(found.common_prefixes.iter().filter_map(Path::filename).map(String::from).collect())
    }

    fn delete(&self, keys: &[String]) -> io::Result<()> {
        let paths = keys.iter().map(|key| self.path(key).map(Ok)).collect::<io::Result<Vec<_>>>()?;
        self.wait(self.client.delete_stream(stream::iter(paths).boxed()).try_for_each(async |_| Ok(())))
    }

    fn delete_below(&self, prefix: &str) -> io::Result<()> {
        self.delete(
            &self.list(prefix)?.iter().map(|each| format!("{prefix}/{}", each.name)).collect::<Vec<_>>(),
        )
    }

    fn append_to(&self, name: &str) -> io::Result<Box<dyn Appender>> {
        Ok(Box::new(Segments { bucket: self.clone(), name: name.into(), len: 0, began: Instant::now() }))
    }

    fn width(&self) -> usize {
        16
    }
}

struct Segments {
    bucket: Bucket,
    name: String,
    len: u64,
    began: Instant,
}

impl Appender for Segments {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !bytes.is_empty() {
            self.bucket.put(&segment(&self.name, self.len), bytes)?;
            self.len += bytes.len() as u64;
        }
        Ok(())
    }

    /// Grows with the file's age, so that a day's training does not leave 100,000 objects.
    fn pause(&self) -> Duration {
        (self.began.elapsed() / 100).clamp(Duration::from_millis(250), Duration::from_secs(10))
    }
}
