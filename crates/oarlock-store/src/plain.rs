//! A value's tagged tree as plain JSON. Nothing is unpickled.

use serde_json::{Map, Value as Json};

pub(crate) fn index_of(node: &Map<String, Json>) -> usize {
    node.get("index").and_then(Json::as_u64).map_or(usize::MAX, |index| index as usize)
}

/// Drops the tags that make the tree exact. `leaf` gets each tagged node that has no plain form, and its path.
pub(crate) fn plain(node: Json, path: &str, leaf: &mut impl FnMut(&str, Map<String, Json>) -> Json) -> Json {
    let below = |name: &dyn std::fmt::Display| {
        if path.is_empty() { name.to_string() } else { format!("{path}.{name}") }
    };
    let mut fields = match node {
        Json::Array(items) => {
            return items.into_iter().enumerate().map(|(at, item)| plain(item, &below(&at), leaf)).collect();
        }
        Json::Object(fields) => fields,
        scalar => return scalar,
    };
    let tag = fields.get("$").and_then(Json::as_str).map(String::from);
    let mut take = |name| fields.shift_remove(name).unwrap_or_default();
    match tag.as_deref() {
        None => {
            fields.into_iter().map(|(name, item)| (name.clone(), plain(item, &below(&name), leaf))).collect()
        }
        Some("tuple" | "set" | "frozenset") => plain(take("items"), path, leaf),
        Some("record") => plain(take("fields"), path, leaf),
        Some("enum") => plain(take("value"), path, leaf),
        Some("int" | "float" | "path") => take("text"),
        Some("dict") => {
            let pairs = serde_json::from_value::<Vec<(Json, Json)>>(take("items")).unwrap_or_default();
            let entry = |(key, item)| {
                let key = plain(key, path, leaf);
                let key = key.as_str().map_or_else(|| key.to_string(), String::from);
                (key.clone(), plain(item, &below(&key), leaf))
            };
            pairs.into_iter().map(entry).collect()
        }
        Some(_) => leaf(path, fields),
    }
}

pub(crate) fn described(mut node: Map<String, Json>) -> Json {
    let kind = node.shift_remove("$").unwrap_or_default();
    if kind == "job" {
        return node.shift_remove("text").unwrap_or_default();
    }
    node.shift_remove("index");
    [("kind".into(), kind)].into_iter().chain(node).collect()
}
