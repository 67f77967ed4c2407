//! Reads a file of inputs. Scalars stay text, since only the parameter's type can say what `1.10` or `no` means.

mod json;
mod toml;
mod yaml;

use std::io::Read;
use std::path::Path;

use serde::Serialize;

/// Two bytes can be a value, which takes hundreds on its way to Python.
const LARGEST_FILE: u64 = 1 << 20;
const DEEPEST: usize = 48;

#[derive(Clone, Serialize)]
pub struct Node {
    line: usize,
    #[serde(flatten)]
    content: Content,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    /// Written without quotes.
    Bare(String),
    Quoted(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

/// A key, its line, and its value.
type Entry = (String, usize, Node);

/// A line, and what is wrong there.
type Problem = (usize, String);

/// Finds the line of a place in a text.
struct Lines(Vec<usize>);

impl Lines {
    fn new(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|end| *end < offset) + 1
    }
}

fn map(entries: Vec<Entry>) -> Result<Content, Problem> {
    let mut seen = std::collections::HashMap::new();
    for (key, line, _) in &entries {
        if let Some(first) = seen.insert(key, line) {
            return Err((*line, format!("{key} is given twice, first on line {first}")));
        }
    }
    Ok(Content::Map(entries))
}

fn check_depth(depth: usize, line: usize) -> Result<(), Problem> {
    if depth > DEEPEST { Err((line, format!("values can be nested {DEEPEST} deep"))) } else { Ok(()) }
}

pub fn read(path: &Path) -> Result<Node, String> {
    let mut bytes = Vec::new();
    fs_err::File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(format!(
            "{} is larger than {} MiB; pass data as a File",
            path.display(),
            LARGEST_FILE >> 20
        ));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let unreadable = text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER));
    let parsed =
        match (unreadable, path.extension().map(|kind| kind.to_string_lossy().to_lowercase()).as_deref()) {
            (Some(at), _) => {
                Err((Lines::new(&text).at(at), "this is not UTF-8 text; save the file as UTF-8".into()))
            }
            (_, Some("json")) => json::parse(&text),
            (_, Some("toml")) => toml::parse(&text),
            (_, Some("yaml" | "yml") | None) => yaml::parse(&text),
            (_, Some(_)) => {
                return Err(format!("{} must end in .yaml, .yml, .toml or .json", path.display()));
            }
        };
    parsed.map_err(|(line, problem)| {
        let unseen = text.lines().take(line).position(|line| line.contains('\u{a0}'));
        let note =
            unseen.map(|index| format!("; line {} has a non-breaking space", index + 1)).unwrap_or_default();
        format!("{}:{line}: {problem}{note}", path.display())
    })
}

/// A flag's value that is a list or a mapping, such as `[1, 2]`.
pub fn parse_inline(text: &str) -> Result<Node, String> {
    yaml::parse(text).map_err(|(_, problem)| problem)
}
