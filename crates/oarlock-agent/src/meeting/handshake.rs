//! Two agents prove to each other that they know the job's secret, without sending it.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Error;

/// The newlines make servers of text protocols answer at once, so a wrong port is found quickly.
pub(super) const GREETING: &[u8; 11] = b"OARLOCK\r\n\r\n";

type Nonce = [u8; 32];

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

/// The version is part of the key, since messages may change between versions.
fn proof(secret: &str, role: &str, guest: &Nonce, host: &Nonce) -> blake3::Hash {
    let key = blake3::derive_key(concat!("oarlock handshake ", env!("CARGO_PKG_VERSION")), secret.as_bytes());
    blake3::keyed_hash(&key, &[role.as_bytes(), guest, host].concat())
}

async fn read<const N: usize>(stream: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub(super) async fn as_guest(stream: &mut TcpStream, secret: &str, name: &str) -> Result<(), Error> {
    let ours = nonce()?;
    stream.write_all(&[&GREETING[..], &ours].concat()).await?;
    if &read(stream).await? != GREETING {
        return Err(Error::NotOarlock(name.into()));
    }
    let theirs = read(stream).await?;
    // The guest goes first, so that a stranger gets nothing to guess the secret from.
    stream.write_all(proof(secret, "guest", &ours, &theirs).as_bytes()).await?;
    if proof(secret, "host", &ours, &theirs) != read::<32>(stream).await? {
        return Err(Error::OtherJob(name.into()));
    }
    Ok(())
}

pub(super) async fn as_host(stream: &mut TcpStream, secret: &str) -> io::Result<()> {
    if &read(stream).await? != GREETING {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let (theirs, ours) = (read(stream).await?, nonce()?);
    stream.write_all(&[&GREETING[..], &ours].concat()).await?;
    if proof(secret, "guest", &theirs, &ours) != read::<32>(stream).await? {
        stream.write_all(&[0; 32]).await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    stream.write_all(proof(secret, "host", &theirs, &ours).as_bytes()).await
}
