//! Finding a model among a checkpoint's tensors. A Python state says in its description which are whose.

use std::collections::BTreeMap;

use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::regions::Region;
use crate::state::tensors::CURSORS;

/// The tensor in which a Python state describes its others, as JSON.
pub const DESCRIPTION: &str = "__reknit__";

/// What `torch.compile` puts before the names in a module.
const COMPILED: &str = "_orig_mod.";

pub struct Model {
    /// Its key in the state; `None` for all of a Rust program's tensors.
    pub entry: Option<String>,
    /// Each of its own names for a tensor, and the checkpoint's. Tied weights have several of the former.
    pub tensors: Vec<(String, String)>,
    pub is_torch: bool,
}

#[derive(Deserialize)]
struct Description {
    /// Each entry's value, and its keys in the state, by its path.
    parts: BTreeMap<String, Box<RawValue>>,
    places: BTreeMap<String, Vec<(Value, bool)>>,
    names: Vec<String>,
    /// By name, for the tensors that are shards.
    #[serde(default)]
    layouts: BTreeMap<String, Region>,
}

impl Description {
    /// Python writes floats that are not finite as bare words, which JSON lacks.
    fn parse(text: &[u8]) -> serde_json::Result<Description> {
        let words = Regex::new(r#"("(?:[^"\\]|\\.)*")|-?Infinity|NaN"#).expect("it is well-formed");
        let keep_strings =
            |found: &regex_lite::Captures<'_>| found.get(1).map_or("null", |one| one.as_str()).to_owned();
        serde_json::from_str(&words.replace_all(&String::from_utf8_lossy(text), keep_strings))
    }

    /// The state dict that `node` is, if it is one. Values in it that are no tensors are listed in `others`.
    fn state_dict(&self, node: &Value, others: &mut Vec<String>) -> Option<Vec<(String, String)>> {
        let mut tensors = Vec::new();
        for item in node.get(1).filter(|_| node[0] == "OrderedDict" || node[0] == "dict")?.as_array()? {
            let (key, value) = (item[0].as_str()?.replace(COMPILED, ""), &item[1]);
            match value[1].as_u64().filter(|_| value[0] == "tensor") {
                Some(number) => tensors.push((key, self.names.get(number as usize)?.clone())),
                None => others.push(key),
            }
        }
        (!tensors.is_empty()).then_some(tensors)
    }
}

/// Where each tensor that is a shard lies, by the description of one rank's state.
pub fn regions(description: Option<&[u8]>) -> serde_json::Result<BTreeMap<String, Region>> {
    description.map_or(Ok(BTreeMap::new()), |text| Ok(Description::parse(text)?.layouts))
}

/// The model under the key `wanted`. Without that, it is the only one, or else the one named `model`.
pub fn choose_model<'a>(
    description: Option<&[u8]>,
    names: impl Iterator<Item = &'a str>,
    wanted: Option<&str>,
) -> Result<Model, String> {
    let Some(description) = description else { return choose_by_name(names, wanted) };
    let description =
        Description::parse(description).map_err(|error| format!("its description cannot be read ({error})"))?;
    let mut models = BTreeMap::new();
    for (path, node) in &description.parts {
        let keys = description.places.get(path).into_iter().flatten();
        let keys: Vec<_> = keys.map(|(key, _)| key.as_str().map_or_else(|| key.to_string(), Into::into)).collect();
        // A value that Python alone can read, such as a huge integer, is no model.
        let (node, mut others) = (serde_json::from_str(node.get()).unwrap_or_default(), Vec::new());
        models.extend(description.state_dict(&node, &mut others).map(|tensors| (keys.join("."), (tensors, others))));
    }
    let all = Vec::from_iter(models.keys().cloned());
    let entry = wanted.or(if let [only] = &all[..] { Some(only) } else { None }).unwrap_or("model");
    let Some((tensors, others)) = models.remove(entry) else {
        return Err(match &all[..] {
            [] => "it has no model".into(),
            _ => format!("it has no model {entry:?}; choose with --entry among {}", all.join(", ")),
        });
    };
    if !others.is_empty() {
        return Err(format!(
            "safetensors holds only dense tensors, and {entry} has {}; use reknit.load",
            others.join(", ")
        ));
    }
    Ok(Model { entry: Some(entry.into()), tensors, is_torch: true })
}

/// In a Rust program's state: the tensor `wanted` and those whose names begin with that and a dot, or else all.
fn choose_by_name<'a>(names: impl Iterator<Item = &'a str>, wanted: Option<&str>) -> Result<Model, String> {
    let names = Vec::from_iter(names.filter(|&name| name != CURSORS));
    let key = |name: &'a str| match wanted {
        Some(wanted) if name != wanted => name.strip_prefix(wanted)?.strip_prefix('.'),
        _ => Some(name),
    };
    let tensors: Vec<_> = names.iter().filter_map(|&name| Some((key(name)?.into(), name.into()))).collect();
    if tensors.is_empty() {
        return Err(format!(
            "it has no tensor {:?}; choose with --entry among {}",
            wanted.unwrap_or(""),
            names.join(", ")
        ));
    }
    Ok(Model { entry: wanted.map(Into::into), tensors, is_torch: false })
}
