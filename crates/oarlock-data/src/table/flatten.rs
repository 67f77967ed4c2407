//! Lays an Arrow array's rows out one after the other.

use std::io::{self, Write};

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, GenericListArray, OffsetSizeTrait};
use arrow_schema::{DataType, Field};

use super::Kind;
use super::decoded::Writer;

pub(super) enum Problem {
    Io(io::Error),
    /// A row of the array, and what is wrong there.
    At(usize, String),
}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// The lists' elements and their one length, or the first list that has another length, with both.
fn uniform<O: OffsetSizeTrait>(
    lists: &GenericListArray<O>,
) -> Result<(ArrayRef, usize), (usize, usize, usize)> {
    let len = lists.offsets().lengths().next().unwrap_or_default();
    match lists.offsets().lengths().enumerate().find(|(_, other)| *other != len) {
        Some((index, other)) => Err((index, other, len)),
        None => Ok((lists.values().slice(lists.offsets()[0].as_usize(), len * lists.len()), len)),
    }
}

/// The innermost elements, and the shape that each row has of them.
fn elements(array: &ArrayRef) -> Result<(ArrayRef, Vec<usize>), Problem> {
    let (mut array, mut shape) = (array.clone(), Vec::new());
    loop {
        let row = |index: usize| index / shape.iter().product::<usize>().max(1);
        if let Some(index) = array
            .logical_nulls()
            .filter(|nulls| nulls.null_count() > 0)
            .and_then(|nulls| nulls.iter().position(|valid| !valid))
        {
            return Err(Problem::At(row(index), "the value is null; fill or drop it first".into()));
        }
        let inner = match array.data_type() {
            DataType::List(_) => uniform(array.as_list::<i32>()),
            DataType::LargeList(_) => uniform(array.as_list::<i64>()),
            DataType::FixedSizeList(_, len) => {
                Ok((array.as_fixed_size_list().values().clone(), *len as usize))
            }
            DataType::Dictionary(..) => {
                let dictionary = array.as_any_dictionary();
                array = arrow_select::take::take(dictionary.values(), dictionary.keys(), None)
                    .map_err(io::Error::other)?;
                continue;
            }
            // How Hugging Face keeps images and sounds.
            DataType::Struct(fields) if fields.find("bytes").is_some() => {
                array = array.as_struct().column_by_name("bytes").cloned().unwrap_or(array);
                continue;
            }
            _ => return Ok((array, shape)),
        };
        let ragged = |(index, found, len)| {
            Problem::At(
                row(index),
                format!("a list of {found} items follows lists of {len}; pad them to one length"),
            )
        };
        let (inner, len) = inner.map_err(ragged)?;
        array = inner;
        shape.push(len);
    }
}

/// Arrow's own tensor type keeps each row flat, and its shape beside it.
fn tensor_shape(field: &Field) -> Result<Option<Vec<usize>>, Problem> {
    if field.extension_type_name() != Some("arrow.fixed_shape_tensor") {
        return Ok(None);
    }
    let about: serde_json::Value = serde_json::from_str(field.extension_type_metadata().unwrap_or_default())
        .map_err(|error| Problem::At(0, format!("the tensors' description is damaged: {error}")))?;
    let numbers = |key: &str| serde_json::from_value::<Vec<usize>>(about[key].clone()).ok();
    match numbers("permutation") {
        Some(axes) if !axes.is_sorted() => {
            Err(Problem::At(0, "the tensors' axes are permuted; write them in C order".into()))
        }
        _ => Ok(numbers("shape")),
    }
}

fn dtype(kind: &DataType) -> Option<String> {
    use DataType::*;
    let bits = kind.primitive_width().unwrap_or_default() * 8;
    Some(match kind {
        Boolean => "bool".into(),
        Utf8 | LargeUtf8 | Utf8View => "str".into(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytes".into(),
        Date32 | Date64 | Timestamp(..) | Duration(_) | Time32(_) | Time64(_) => format!("int{bits}"),
        kind if kind.is_signed_integer() => format!("int{bits}"),
        kind if kind.is_unsigned_integer() => format!("uint{bits}"),
        kind if kind.is_floating() => format!("float{bits}"),
        _ => return None,
    })
}

pub(super) fn append(array: &ArrayRef, field: &Field, writer: &mut Writer) -> Result<(), Problem> {
    if array.is_empty() {
        return Ok(());
    }
    let (values, shape) = elements(array)?;
    let shape = tensor_shape(field)?
        .filter(|own| own.iter().product::<usize>() == shape.iter().product::<usize>())
        .unwrap_or(shape);
    let kind = dtype(values.data_type())
        .map(|dtype| Kind { dtype, shape })
        .filter(|kind| kind.row_size().is_some() || kind.shape.is_empty());
    let unreadable = || {
        Problem::At(
            0,
            format!("{} is no number, array, text or bytes; leave it out with `columns`", field.data_type()),
        )
    };
    let kind = kind.ok_or_else(unreadable)?;
    let earlier = writer.kind.get_or_insert_with(|| kind.clone());
    if *earlier != kind {
        return Err(Problem::At(0, format!("{kind} follows rows of {earlier}")));
    }
    let time = values.data_type().is_temporal().then(|| values.data_type().clone());
    if writer.rows > 0 && writer.time != time {
        return Err(Problem::At(0, format!("{} follows rows in another unit", values.data_type())));
    }
    writer.time = time;
    writer.rows += array.len();
    let mut rows =
        |row: &dyn Fn(usize) -> Vec<u8>| (0..values.len()).try_for_each(|index| writer.push(&row(index)));
    Ok(match values.data_type() {
        DataType::Utf8 => rows(&|index| values.as_string::<i32>().value(index).into()),
        DataType::LargeUtf8 => rows(&|index| values.as_string::<i64>().value(index).into()),
        DataType::Utf8View => rows(&|index| values.as_string_view().value(index).into()),
        DataType::Binary => rows(&|index| values.as_binary::<i32>().value(index).into()),
        DataType::LargeBinary => rows(&|index| values.as_binary::<i64>().value(index).into()),
        DataType::BinaryView => rows(&|index| values.as_binary_view().value(index).into()),
        DataType::FixedSizeBinary(_) => rows(&|index| values.as_fixed_size_binary().value(index).into()),
        DataType::Boolean => {
            writer.data.write_all(&values.as_boolean().values().iter().map(u8::from).collect::<Vec<_>>())
        }
        kind => {
            let (data, width) = (values.to_data(), kind.primitive_width().unwrap_or_default());
            writer.data.write_all(&data.buffers()[0][data.offset() * width..][..data.len() * width])
        }
    }?)
}
