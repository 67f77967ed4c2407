use std::collections::{HashMap, HashSet};

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::{Content, Entry, Node, Problem, check_depth, map};

/// Aliases can make a few lines stand for billions of values.
const MOST_ALIASED: usize = 32 << 20;

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    /// With their sizes and depths.
    anchors: HashMap<usize, (Node, usize, usize)>,
    aliased: usize,
}

pub(super) fn parse(text: &str) -> Result<Node, Problem> {
    let mut reader = Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), aliased: 0 };
    let mut found = None;
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => {
                return Ok(found.unwrap_or(Node { line: 1, content: Content::Map(Vec::new()) }));
            }
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, line) => match reader.node(event, line, 0)? {
                Node { content: Content::Bare(text), .. } if text.is_empty() => {}
                node if found.is_none() => found = Some(node),
                _ => return Err((line, "a second document begins here; the inputs must be one".into())),
            },
        }
    }
}

/// An anchor keeps a copy of its node, and each alias makes another.
fn count_copy(copied: &mut usize, size: usize, line: usize) -> Result<(), Problem> {
    *copied += size;
    match *copied > MOST_ALIASED {
        true => Err((line, format!("anchors and aliases stand for more than {} MiB", MOST_ALIASED >> 20))),
        false => Ok(()),
    }
}

/// Roughly the memory that a node takes, and how deep it goes.
fn measure(node: &Node) -> (usize, usize) {
    let below: Vec<_> = match &node.content {
        Content::Bare(text) | Content::Quoted(text) => return (size_of::<Node>() + text.len(), 0),
        Content::List(items) => items.iter().map(measure).collect(),
        Content::Map(entries) => entries
            .iter()
            .map(|(key, _, value)| (measure(value), key.len()))
            .map(|((size, depth), key)| (size + key, depth))
            .collect(),
    };
    below.into_iter().fold((size_of::<Node>(), 0), |all, (size, depth)| (all.0 + size, all.1.max(depth + 1)))
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize), Problem> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => Err((error.marker().line(), error.info().into())),
            None => Ok((Event::StreamEnd, 0)),
        }
    }

    /// The nodes up to the end of a list or a mapping.
    fn items(&mut self, depth: usize) -> Result<Vec<Node>, Problem> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd | Event::MappingEnd, _) => return Ok(items),
                (event, line) => items.push(self.node(event, line, depth + 1)?),
            }
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node, Problem> {
        check_depth(depth, line)?;
        // PyYAML marks each tuple that it saves.
        let check = |tag: Option<&Tag>| match tag
            .filter(|tag| !tag.is_yaml_core_schema() || tag.suffix.starts_with("python/"))
        {
            Some(tag) if tag.suffix != "python/tuple" => {
                Err((line, format!("the tag !{} has no meaning here", tag.suffix)))
            }
            _ => Ok(()),
        };
        let (anchor, content) = match event {
            Event::Alias(anchor) => {
                let (node, size, below) =
                    self.anchors.get(&anchor).ok_or((line, "this alias refers to itself".into()))?;
                check_depth(depth + below, line)?;
                count_copy(&mut self.aliased, *size, line)?;
                return Ok(node.clone());
            }
            Event::Scalar(text, style, anchor, tag) => {
                check(tag.as_deref())?;
                let is_bare = style == ScalarStyle::Plain && tag.is_none_or(|tag| tag.suffix != "str");
                (anchor, if is_bare { Content::Bare(text.into()) } else { Content::Quoted(text.into()) })
            }
            Event::SequenceStart(anchor, tag) => {
                (anchor, check(tag.as_deref()).and_then(|()| self.items(depth)).map(Content::List)?)
            }
            Event::MappingStart(anchor, tag) => {
                (anchor, mapping(check(tag.as_deref()).and_then(|()| self.items(depth))?)?)
            }
            _ => return Err((line, "a value is missing".into())),
        };
        let node = Node { line, content };
        if anchor > 0 {
            let (size, depth) = measure(&node);
            count_copy(&mut self.aliased, size, line)?;
            self.anchors.insert(anchor, (node.clone(), size, depth));
        }
        Ok(node)
    }
}

/// `nodes` are keys and values in turn. What `<<` brings in yields to the mapping's own keys.
fn mapping(nodes: Vec<Node>) -> Result<Content, Problem> {
    let (mut own, mut merged, mut nodes) = (Vec::<Entry>::new(), Vec::new(), nodes.into_iter());
    while let Some((key, value)) = nodes.next().zip(nodes.next()) {
        match (key.content, value.content) {
            (Content::Bare(name), Content::List(maps)) if name == "<<" => merged.extend(maps),
            (Content::Bare(name), content) if name == "<<" => merged.push(Node { line: key.line, content }),
            (Content::Bare(name) | Content::Quoted(name), content) => {
                own.push((name, key.line, Node { line: value.line, content }))
            }
            _ => return Err((key.line, "a key must be a name".into())),
        }
    }
    let mut names: HashSet<_> = own.iter().map(|(name, ..)| name.clone()).collect();
    for node in merged {
        let Content::Map(entries) = node.content else {
            return Err((node.line, "<< needs a mapping".into()));
        };
        own.extend(entries.into_iter().filter(|(name, ..)| names.insert(name.clone())));
    }
    map(own)
}
