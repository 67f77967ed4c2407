//! `.npy` and IDX files: a header, and then one array whose first axis is the rows.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use super::decoded::{self, Writer};
use super::{Column, Kind, map, refuse};

/// As in NumPy.
const MOST_AXES: usize = 64;

struct Header {
    kind: Kind,
    rows: usize,
    size: usize,
    /// The size of the elements, if their bytes are in the other order.
    swapped: Option<usize>,
    is_fortran: bool,
}

impl Header {
    fn data_size(&self) -> usize {
        self.rows.saturating_mul(self.kind.row_size().unwrap_or_default())
    }
}

fn is_packed(file: &Path) -> io::Result<bool> {
    Ok(BufReader::new(fs_err::File::open(file)?).fill_buf()?.starts_with(b"\x1f\x8b"))
}

fn reader(file: &Path) -> io::Result<Box<dyn Read>> {
    let plain = BufReader::new(fs_err::File::open(file)?);
    Ok(if is_packed(file)? { Box::new(flate2::bufread::MultiGzDecoder::new(plain)) } else { Box::new(plain) })
}

fn header(from: &mut dyn Read) -> Result<Header, String> {
    let mut take = |count: usize| {
        let mut bytes = Vec::new();
        let is_whole = from.take(count as u64).read_to_end(&mut bytes).is_ok_and(|read| read == count);
        if is_whole { Ok(bytes) } else { Err("it is cut short within its header".to_owned()) }
    };
    let (descr, dimensions, is_fortran, size) = match take(4)?[..] {
        [0x93, b'N', b'U', b'M'] => {
            let width = if take(4)?[2] == 1 { 2 } else { 4 };
            let len = take(width)?.iter().rev().fold(0, |len, byte| len << 8 | usize::from(*byte));
            let text = String::from_utf8_lossy(&take(len)?).replace(' ', "");
            let between = |key: &str, end: char| {
                text.split_once(key).and_then(|(_, rest)| rest.split(end).next()).unwrap_or_default()
            };
            let dimensions = between("'shape':(", ')')
                .split(',')
                .filter(|each| !each.is_empty())
                .map(|each| each.trim_end_matches('L').parse::<usize>())
                .collect::<Result<Vec<_>, _>>()
                .map_err(|_| "the shape in its header is damaged".to_owned())?;
            (
                between("'descr':'", '\'').to_owned(),
                dimensions,
                text.contains("'fortran_order':True"),
                8 + width + len,
            )
        }
        [0, 0, code @ (8 | 9 | 11..=14), count] => {
            let dimensions = take(4 * usize::from(count))?;
            let dimensions: Vec<_> =
                dimensions.as_chunks().0.iter().map(|each| u32::from_be_bytes(*each) as usize).collect();
            (
                ["|u1", "|i1", "", ">i2", ">i4", ">f4", ">f8"][usize::from(code - 8)].into(),
                dimensions,
                false,
                4 + 4 * usize::from(count),
            )
        }
        _ => return Err("it is not a Parquet, Arrow, .npy or IDX file".into()),
    };
    let element =
        descr.get(2..).and_then(|size| size.parse().ok()).filter(|size| [1, 2, 4, 8].contains(size));
    let (dtype, element): (_, usize) = match (descr.get(1..2), element) {
        (Some("b"), Some(1)) => ("bool".into(), 1),
        (Some("i"), Some(size)) => (format!("int{}", size * 8), size),
        (Some("u"), Some(size)) => (format!("uint{}", size * 8), size),
        (Some("f"), Some(size @ 2..)) => (format!("float{}", size * 8), size),
        _ => return Err("its elements are not plain numbers; save it as Parquet".into()),
    };
    let (rows, shape) = dimensions.split_first().ok_or("it is one number, and has no rows")?;
    // With rows of no bytes, the file's size would bound neither their number nor their shape.
    if shape.contains(&0) {
        return Err(format!("its rows have the shape {shape:?}, and so hold nothing"));
    } else if dimensions.len() > MOST_AXES {
        return Err(format!("it has {} axes, and an array can have {MOST_AXES}", dimensions.len()));
    }
    let swapped = descr.starts_with('>').then_some(element);
    Ok(Header {
        kind: Kind { dtype, shape: shape.into() },
        rows: *rows,
        size,
        swapped,
        is_fortran: is_fortran && !shape.is_empty() && *rows > 0,
    })
}

fn cut_short<T>(file: &Path, header: &Header, found: usize) -> io::Result<T> {
    let row = found / header.kind.row_size().unwrap_or_default().max(1);
    refuse(file, format!("it is cut short at row {row} of {}", header.rows))
}

pub(super) fn open(name: &str, file: &Path) -> io::Result<Column> {
    let mut from = reader(file)?;
    let header = header(&mut from).or_else(|problem| refuse(file, problem))?;
    let is_packed = is_packed(file)?;
    if !is_packed {
        let data = map(file)?;
        if data.len() - header.size < header.data_size() {
            return cut_short(file, &header, data.len() - header.size);
        } else if header.swapped.is_none() && !header.is_fortran {
            return Ok(Column {
                name: name.into(),
                rows: header.rows,
                kind: header.kind,
                data,
                start: header.size,
                ends: None,
            });
        }
    } else if header.is_fortran {
        return refuse(file, "it is in Fortran order, which is read only unpacked");
    }
    let decode = |writers: &mut [Writer]| {
        (writers[0].kind, writers[0].rows) = (Some(header.kind.clone()), header.rows);
        if header.is_fortran {
            transpose(file, &header, &mut writers[0].data)
        } else {
            unpack(file, &header, &mut from, &mut writers[0].data)
        }
    };
    Ok(decoded::columns(&[file.into()], &[name.into()], decode)?.remove(0))
}

fn swap(header: &Header, bytes: &mut [u8]) {
    header.swapped.inspect(|size| bytes.chunks_exact_mut(*size).for_each(<[u8]>::reverse));
}

fn unpack(file: &Path, header: &Header, from: &mut dyn Read, to: &mut impl Write) -> io::Result<()> {
    let (mut done, mut block) = (0, Vec::new());
    while done < header.data_size() {
        let wanted = (header.data_size() - done).min(1 << 20);
        block.clear();
        match from.take(wanted as u64).read_to_end(&mut block) {
            Ok(read) if read == wanted => done += read,
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                return refuse(file, format!("it is damaged: {error}"));
            }
            _ => return cut_short(file, header, done + block.len()),
        }
        swap(header, &mut block);
        to.write_all(&block)?;
    }
    // The checksum comes last.
    io::copy(from, &mut io::sink()).map(drop).or_else(|error| refuse(file, format!("it is damaged: {error}")))
}

fn transpose(file: &Path, header: &Header, to: &mut impl Write) -> io::Result<()> {
    let (data, element) =
        (map(file)?, Kind { shape: Vec::new(), ..header.kind.clone() }.row_size().unwrap_or_default());
    // Where each element of row 0 is, in C order.
    let (mut places, mut stride) = (vec![0], header.rows);
    for dimension in &header.kind.shape {
        places = places
            .iter()
            .flat_map(|place| (0..*dimension).map(move |index| place + index * stride))
            .collect();
        stride *= dimension;
    }
    let mut row = Vec::new();
    (0..header.rows).try_for_each(|index| {
        row.clear();
        places
            .iter()
            .for_each(|place| row.extend(&data[header.size + (place + index) * element..][..element]));
        swap(header, &mut row);
        to.write_all(&row)
    })
}
