//! The header of a safetensors file, for results and for checkpoints alike.

use std::io::{self, Write};
use std::path::Path;

use fs_err::File;
use serde::Deserialize;
use serde_json::{Map, json};

/// As safetensors has it.
#[derive(Deserialize)]
pub(crate) struct Layout {
    pub(crate) size: u64,
    pub(crate) dtype: String,
    pub(crate) shape: Vec<u64>,
}

/// A new file with its header. The arrays' bytes are to follow, in this order.
pub(crate) fn begin_safetensors<'a>(
    path: &Path,
    arrays: impl Iterator<Item = (&'a str, &'a Layout)>,
) -> io::Result<File> {
    let (mut header, mut end) = (Map::new(), 0);
    for (name, Layout { size, dtype, shape }) in arrays {
        if header
            .insert(name.into(), json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}))
            .is_some()
        {
            return Err(io::Error::other(format!("two of the result's arrays would be named {name}")));
        }
        end += size;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = File::create_new(path)?;
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()).map(|()| file)
}
