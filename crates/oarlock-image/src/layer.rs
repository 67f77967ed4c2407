//! A directory as a layer whose bytes depend on its files' names and contents alone.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};
use tempfile::NamedTempFile;

/// The start of 2000, since a zip file, which programs make of their own source, has no year before 1980.
const WRITTEN: u64 = 946_684_800;

pub(crate) struct Layer {
    pub(crate) file: NamedTempFile,
    pub(crate) digest: String,
    /// The digest before compression.
    pub(crate) diff_id: String,
}

pub(crate) fn digest(hasher: Sha256) -> String {
    format!("sha256:{}", hex::encode(hasher.finalize()))
}

struct Hashing<W>(W, Sha256);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| self.1.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// With no owner and no time. A socket or a pipe is passed over.
pub(crate) fn append(archive: &mut tar::Builder<impl Write>, root: &Path, path: &Path) -> io::Result<()> {
    let (name, about) = (path.strip_prefix(root).map_err(io::Error::other)?, fs_err::symlink_metadata(path)?);
    let mut header = Header::new_gnu();
    header.set_mode(if about.is_file() && about.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 });
    header.set_size(if about.is_file() { about.len() } else { 0 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(WRITTEN);
    if about.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        archive.append_link(&mut header, name, fs_err::read_link(path)?)?;
    } else if about.is_dir() {
        header.set_entry_type(EntryType::Directory);
        archive.append_data(&mut header, name, io::empty())?;
    } else if about.is_file() {
        header.set_entry_type(EntryType::Regular);
        // A log may grow meanwhile.
        let mut content = fs_err::File::open(path)?.take(about.len());
        archive.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other(format!("{} changed while it was being read", path.display())));
        }
    }
    Ok(())
}

impl Layer {
    /// `root` stands for the image's.
    pub(crate) fn of(root: &Path) -> io::Result<Self> {
        let file = NamedTempFile::new()?;
        let zipped =
            GzEncoder::new(Hashing(BufWriter::new(file.reopen()?), Sha256::new()), Compression::new(2));
        let mut archive = tar::Builder::new(Hashing(zipped, Sha256::new()));
        for entry in walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name() {
            append(&mut archive, root, entry?.path())?;
        }
        let Hashing(zipped, plain) = archive.into_inner()?;
        let Hashing(mut writer, compressed) = zipped.finish()?;
        writer.flush()?;
        Ok(Self { file, digest: digest(compressed), diff_id: digest(plain) })
    }
}
