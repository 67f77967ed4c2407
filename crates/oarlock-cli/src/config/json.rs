use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Content, Lines, Node, Problem, check_depth, map};

/// An object's members as they are written, with any that repeat.
struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| members.next_entry().transpose()).collect()
    }
}

fn problem(error: &serde_json::Error, first_line: usize) -> Problem {
    let text = error.to_string();
    (
        first_line + error.line().max(1) - 1,
        text.rsplit_once(" at line ").map_or(&*text, |(what, _)| what).into(),
    )
}

pub(super) fn parse(text: &str) -> Result<Node, Problem> {
    let advise = |(line, what)| {
        (line, format!("{what} (JSON has no comments, no NaN and no comma after a last item)"))
    };
    node(serde_json::from_str(text).map_err(|error| advise(problem(&error, 1)))?, text, &Lines::new(text), 0)
}

fn node(raw: &RawValue, text: &str, lines: &Lines, depth: usize) -> Result<Node, Problem> {
    let (raw, below) = (raw.get(), |raw| node(raw, text, lines, depth + 1));
    let line = lines.at(raw.as_ptr().addr() - text.as_ptr().addr());
    let refuse = |error| problem(&error, line);
    check_depth(depth, line)?;
    let content = match raw.as_bytes()[0] {
        b'"' => Content::Quoted(serde_json::from_str(raw).map_err(refuse)?),
        b'[' => Content::List(
            serde_json::from_str::<Vec<_>>(raw)
                .map_err(refuse)?
                .into_iter()
                .map(below)
                .collect::<Result<_, _>>()?,
        ),
        b'{' => {
            let members = serde_json::Deserializer::from_str(raw).deserialize_map(Members).map_err(refuse)?;
            map(members
                .into_iter()
                .map(|(key, raw)| below(raw).map(|value| (key, value.line, value)))
                .collect::<Result<_, _>>()?)?
        }
        _ => Content::Bare(raw.into()),
    };
    Ok(Node { line, content })
}
