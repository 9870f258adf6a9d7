//! Reading COCO's JSON as people save it, one entry at a time.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The id of an image or a category. `42`, `42.0` and `"42"` are the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Id {
    Number(i128),
    Text(String),
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Id::Number(number) => number.fmt(f),
            Id::Text(text) => write!(f, "{text:?}"),
        }
    }
}

/// Any value that is not a list or a map.
#[derive(Clone, Debug, Default)]
pub(super) enum Scalar<'a> {
    #[default]
    Missing,
    Whole(i128),
    Real(f64),
    Text(Cow<'a, str>),
}

impl Scalar<'_> {
    pub fn id(&self, key: &str) -> Result<Id, String> {
        match self {
            Scalar::Missing => Err(format!("it has no {key:?}")),
            &Scalar::Whole(number) => Ok(Id::Number(number)),
            &Scalar::Real(real) if real.fract() == 0.0 && real.abs() < 2e38 => Ok(Id::Number(real as i128)),
            Scalar::Real(real) => Err(format!("its {key:?} is {real}, which is not an id")),
            Scalar::Text(text) => {
                let number = text.parse().ok().filter(|number: &i128| number.to_string() == *text);
                Ok(number.map_or_else(|| Id::Text(text.to_string()), Id::Number))
            }
        }
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>, String> {
        match self {
            Scalar::Missing => Ok(None),
            &Scalar::Whole(number) => Ok(Some(number as f64)),
            &Scalar::Real(real) => Ok(Some(real)),
            Scalar::Text(text) => match text.trim() {
                NAN => Ok(Some(f64::NAN)),
                text => text.parse().map(Some).map_err(|_| format!("its {key:?} has {text:?}, which is not a number")),
            },
        }
    }
}

impl<'de> Deserialize<'de> for Scalar<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Any;
        impl<'de> Visitor<'de> for Any {
            type Value = Scalar<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a number or a string")
            }

            fn visit_unit<E>(self) -> Result<Self::Value, E> {
                Ok(Scalar::Missing)
            }

            fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
                Ok(Scalar::Whole(value.into()))
            }

            fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
                Ok(Scalar::Whole(value.into()))
            }

            fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
                Ok(Scalar::Whole(value.into()))
            }

            fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
                Ok(Scalar::Real(value))
            }

            fn visit_borrowed_str<E>(self, value: &'de str) -> Result<Self::Value, E> {
                Ok(Scalar::Text(value.into()))
            }

            fn visit_str<E>(self, value: &str) -> Result<Self::Value, E> {
                Ok(Scalar::Text(value.to_owned().into()))
            }
        }
        deserializer.deserialize_any(Any)
    }
}

/// A box's first four items, and how many it has.
#[derive(Default)]
pub(super) struct Items<'a>(pub [Scalar<'a>; 4], pub usize);

impl<'de> Deserialize<'de> for Items<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;
        impl<'de> Visitor<'de> for List {
            type Value = Items<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a \"bbox\" of [x, y, width, height]")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Items<'de>, A::Error> {
                let mut items = Items::default();
                while let Some(item) = list.next_element()? {
                    items.0[items.1.min(3)] = item;
                    items.1 += 1;
                }
                Ok(items)
            }
        }
        deserializer.deserialize_seq(List)
    }
}

/// What is used of an image, a category, an annotation or a detection.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a, 'a: 'de"), expecting = "an object")]
pub(super) struct Entry<'a> {
    pub id: Scalar<'a>,
    pub name: Scalar<'a>,
    pub image_id: Scalar<'a>,
    pub category_id: Scalar<'a>,
    pub bbox: Option<Items<'a>>,
    pub score: Scalar<'a>,
    pub area: Scalar<'a>,
    pub iscrowd: Scalar<'a>,
}

/// A list of entries in a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum List {
    /// The file itself is the list.
    Whole,
    Images,
    Categories,
    Annotations,
}

impl List {
    /// An entry's place, as Python or jq would write it.
    pub fn place(self, index: usize) -> String {
        format!("entry {}[{index}]", ["", "images", "categories", "annotations"][self as usize])
    }
}

/// Takes each list as it opens, and then each of its entries.
pub(super) trait Sink: Default {
    fn open(&mut self, list: List) -> Result<(), String>;
    fn take(&mut self, list: List, entry: &Entry<'_>) -> Result<(), String>;
}

struct Reader<'a, S> {
    sink: &'a mut S,
    list: List,
    place: &'a Cell<Option<(List, usize)>>,
}

impl<'de, S: Sink> DeserializeSeed<'de> for Reader<'_, S> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.list == List::Whole { deserializer.deserialize_any(self) } else { deserializer.deserialize_seq(self) }
    }
}

impl<'de, S: Sink> Visitor<'de> for Reader<'_, S> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.list == List::Whole { "a list or an object in COCO's format" } else { "a list" })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.sink.open(self.list).map_err(de::Error::custom)?;
        for index in 0.. {
            self.place.set(Some((self.list, index)));
            let Some(entry) = entries.next_element()? else { break };
            self.sink.take(self.list, &entry).map_err(de::Error::custom)?;
        }
        self.place.set(None);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let list = match &key[..] {
                "images" => List::Images,
                "categories" => List::Categories,
                "annotations" => List::Annotations,
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    continue;
                }
            };
            map.next_value_seed(Reader { sink: &mut *self.sink, list, place: self.place })?;
        }
        Ok(())
    }
}

const ZERO_BYTES: &str = "this is not one valid JSON document: it has zero bytes, as binary files, UTF-32, and UTF-16 \
                          without a byte-order mark have; save it as JSON in UTF-8";

/// What a bare `NaN` becomes: a string of the same length, so that positions in messages stay right.
const NAN: &str = "~";

/// Python writes `NaN` and `Infinity`, which JSON lacks. Gives `text` with those as strings, if it has any.
fn quote_specials(text: &str) -> Option<String> {
    let mut bytes = text.as_bytes().to_vec();
    let specials: [(&[u8], &[u8]); 3] =
        [(b"NaN", b"\"~\""), (b"-Infinity", b"\"-inf\"   "), (b"Infinity", b"\"inf\"   ")];
    let (mut at, mut in_string, mut any) = (0, false, false);
    while at < bytes.len() {
        match specials.iter().find(|(bare, _)| !in_string && bytes[at..].starts_with(bare)) {
            Some((_, quoted)) => {
                bytes[at..at + quoted.len()].copy_from_slice(quoted);
                (at, any) = (at + quoted.len(), true);
            }
            None => {
                in_string ^= bytes[at] == b'"';
                at += if bytes[at] == b'\\' { 2 } else { 1 };
            }
        }
    }
    any.then(|| String::from_utf8(bytes).expect("only ASCII has been replaced, by ASCII"))
}

fn parse<S: Sink>(text: &str) -> Result<S, (serde_json::Error, Option<(List, usize)>)> {
    let (mut sink, place) = (S::default(), Cell::new(None));
    let mut parser = serde_json::Deserializer::from_str(text);
    let outcome = Reader { sink: &mut sink, list: List::Whole, place: &place }.deserialize(&mut parser);
    outcome.and_then(|()| parser.end()).map(|()| sink).map_err(|error| (error, place.get()))
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. Bytes of a legacy encoding, which only names can have, are replaced.
pub(super) fn read<S: Sink>(bytes: &[u8]) -> Result<S, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.trim_ascii().is_empty() {
        return Err("it is empty".into());
    }
    let outcome = match parse(&text) {
        Err(failure) if failure.0.is_syntax() => quote_specials(&text).map_or(Err(failure), |quoted| parse(&quoted)),
        outcome => outcome,
    };
    outcome.map_err(|(error, place)| {
        let place = place.map(|(list, index)| list.place(index) + ": ").unwrap_or_default();
        let (line, column) = (error.line(), error.column());
        let cause = error.to_string();
        let cause = cause.trim_end_matches(&format!(" at line {line} column {column}"));
        let problem = match error.classify() {
            serde_json::error::Category::Eof => "the JSON is cut off here".into(),
            serde_json::error::Category::Syntax if text.contains('\0') => ZERO_BYTES.into(),
            serde_json::error::Category::Syntax => format!("this is not one valid JSON document: {cause}"),
            _ => cause.to_owned(),
        };
        format!("{place}{problem} (line {line}, column {column})")
    })
}
