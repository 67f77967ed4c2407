use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Content, Lines, Node, Problem, check_depth};

pub(super) fn parse(text: &str) -> Result<Node, Problem> {
    let lines = Lines::new(text);
    let table = DeTable::parse(text)
        .map_err(|error| (lines.at(error.span().unwrap_or_default().start), error.message().into()))?;
    node(&Spanned::new(0..0, DeValue::Table(table.into_inner())), text, &lines, 0)
}

fn node(value: &Spanned<DeValue<'_>>, text: &str, lines: &Lines, depth: usize) -> Result<Node, Problem> {
    let (line, below) = (lines.at(value.span().start), |value| node(value, text, lines, depth + 1));
    check_depth(depth, line)?;
    let content = match value.get_ref() {
        DeValue::String(string) => Content::Quoted(string.to_string()),
        DeValue::Array(items) => Content::List(items.iter().map(below).collect::<Result<_, _>>()?),
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, value)| {
                Ok((key.get_ref().to_string(), lines.at(key.span().start), below(value)?))
            });
            Content::Map(entries.collect::<Result<_, _>>()?)
        }
        _ => Content::Bare(text[value.span()].into()),
    };
    Ok(Node { line, content })
}
