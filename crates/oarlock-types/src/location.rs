use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    Directory(PathBuf),
    S3 { bucket: String, prefix: String },
}

impl Place {
    pub fn join(&self, name: &str) -> Self {
        match self {
            Self::Directory(root) => Self::Directory(root.join(name)),
            Self::S3 { bucket, prefix } => Self::S3 {
                bucket: bucket.clone(),
                prefix: format!("{prefix}/{name}").trim_matches('/').into(),
            },
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(root) => write!(f, "{}", root.display()),
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

/// Where the store is, whether or not it exists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub place: Place,
    /// Where this machine keeps blobs: the store itself, or a mirror of one on S3.
    pub local: PathBuf,
    /// The user named it.
    pub chosen: bool,
    /// Many of a cluster's nodes use it at once, so each looks seldom.
    pub is_crowded: bool,
}
