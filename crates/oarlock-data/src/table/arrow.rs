//! Reads Parquet files, and Arrow's in both their forms.

use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_ipc::{Block, Footer, root_as_footer};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::decoded::{self, Writer};
use super::flatten::{self, Problem};
use super::{Column, map, refuse};

const BATCH_BYTES: i64 = 16 << 20;
const PARQUET: &[u8] = b"PAR1";
const ARROW_FILE: &[u8] = b"ARROW1";
const ARROW_STREAM: &[u8] = b"\xff\xff\xff\xff";
const STREAM_END: &[u8] = b"\xff\xff\xff\xff\0\0\0\0";

fn form(file: &Path) -> io::Result<Option<&'static [u8]>> {
    let mut reader = BufReader::new(fs_err::File::open(file)?);
    let start = reader.fill_buf()?;
    Ok([PARQUET, ARROW_FILE, ARROW_STREAM].into_iter().find(|magic| start.starts_with(magic)))
}

pub(super) fn is_one(file: &Path) -> io::Result<bool> {
    Ok(form(file)?.is_some())
}

fn footer(file: &[u8]) -> Option<Footer<'_>> {
    let (rest, end) = file.split_last_chunk::<10>()?;
    let start = rest.len().checked_sub(read_footer_length(*end).ok()?)?;
    root_as_footer(&rest[start..]).ok()
}

/// Arrow's reader allocates the lengths that a footer gives, and panics at one that is negative or tiny.
fn has_sound_footer(file: &[u8]) -> bool {
    let size = file.len() as i64;
    let fits = |block: &Block| {
        (8..size).contains(&i64::from(block.metaDataLength())) && (0..size).contains(&block.bodyLength())
    };
    let Some(found) = footer(file) else { return false };
    found.dictionaries().into_iter().chain(found.recordBatches()).flatten().all(fits)
}

/// Of Parquet, only the `wanted` columns are read.
fn reader(file: &Path, wanted: Option<&[String]>) -> io::Result<Box<dyn RecordBatchReader>> {
    let opened = fs_err::File::open(file)?.into_file();
    let parquet = |opened| -> Result<Box<dyn RecordBatchReader>, parquet::errors::ParquetError> {
        let builder = ParquetRecordBatchReaderBuilder::try_new(opened)?;
        let fields = builder.schema().fields().iter().enumerate();
        let roots = fields
            .filter(|(_, field)| wanted.is_none_or(|wanted| wanted.contains(field.name())))
            .map(|(index, _)| index);
        let mask = ProjectionMask::roots(builder.parquet_schema(), roots);
        // Encoded sizes can be tiny, so each value counts for eight bytes at least.
        let size = |group: &parquet::file::metadata::RowGroupMetaData| {
            group
                .columns()
                .iter()
                .map(|column| column.uncompressed_size().max(column.num_values() * 8))
                .sum::<i64>()
                / group.num_rows().max(1)
        };
        let widest = builder.metadata().row_groups().iter().map(size).max().unwrap_or_default();
        Ok(Box::new(
            builder
                .with_projection(mask)
                .with_batch_size((BATCH_BYTES / widest.max(1)).clamp(1, 65_536) as usize)
                .build()?,
        ))
    };
    let boxed = |reader| Box::new(reader) as Box<dyn RecordBatchReader>;
    let reader = match form(file)? {
        Some(PARQUET) => parquet(opened).map_err(|error| error.to_string()),
        Some(ARROW_FILE) if !has_sound_footer(&map(file)?) => Err("its footer does not fit it".into()),
        Some(ARROW_FILE) => {
            FileReader::try_new_buffered(opened, None).map(boxed).map_err(|error| error.to_string())
        }
        // Its reader takes a cut between two batches for the end.
        Some(_) if !map(file)?.ends_with(STREAM_END) => Err("the stream has no end mark".into()),
        Some(_) => StreamReader::try_new_buffered(opened, None)
            .map(|reader| Box::new(reader) as _)
            .map_err(|error| error.to_string()),
        None => return refuse(file, "it does not begin as a Parquet or an Arrow file does"),
    };
    reader.or_else(|error| {
        refuse(
            file,
            format!("it is cut short or damaged at its end, byte {} ({error})", file.metadata()?.len()),
        )
    })
}

pub(super) fn names(file: &Path) -> io::Result<Vec<String>> {
    let schema = reader(file, None)?.schema();
    // pandas stores a frame's unnamed index so.
    Ok(schema
        .fields()
        .iter()
        .map(|field| field.name().clone())
        .filter(|name| !name.starts_with("__index_level_"))
        .collect())
}

pub(super) fn open(files: &[PathBuf], wanted: &[String]) -> io::Result<Vec<Column>> {
    decoded::columns(files, wanted, |writers| files.iter().try_for_each(|file| decode(file, wanted, writers)))
}

fn decode(file: &Path, wanted: &[String], writers: &mut [Writer]) -> io::Result<()> {
    let mut rows = 0;
    for batch in reader(file, Some(wanted))? {
        let batch = batch.or_else(|error| {
            refuse(file, format!("it is cut short or damaged after row {rows} ({error})"))
        })?;
        for (name, writer) in wanted.iter().zip(&mut *writers) {
            let Some((index, field)) = batch.schema_ref().column_with_name(name) else {
                return refuse(
                    file,
                    format!("there is no column {name:?}; its columns are {}", names(file)?.join(", ")),
                );
            };
            match flatten::append(batch.column(index), field, writer) {
                Ok(()) => {}
                Err(Problem::Io(error)) => return Err(error),
                Err(Problem::At(row, what)) => {
                    return refuse(file, format!("column {name}, row {}: {what}", rows + row));
                }
            }
        }
        rows += batch.num_rows();
    }
    Ok(())
}
