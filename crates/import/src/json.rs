//! Reads JSON, keeping the line of each value and every key that is repeated.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::element::{DEEPEST, Element, MOST_ELEMENTS, too_deep, too_many};
use crate::source::{Place, Result};

/// `place_of` says where a byte of the text is.
pub(crate) fn read(text: &str, place_of: &dyn Fn(usize) -> Place) -> Result<Element> {
    let whole: &RawValue = serde_json::from_str(text).map_err(|error| {
        let before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
        place_of(before.map(str::len).sum()).error(format!("this is not valid JSON: {error}"))
    })?;
    Reader { text, place_of, elements: 0 }.element("", whole, 0)
}

struct Reader<'a> {
    text: &'a str,
    place_of: &'a dyn Fn(usize) -> Place,
    elements: usize,
}

impl Reader<'_> {
    fn element(&mut self, name: &str, value: &RawValue, depth: usize) -> Result<Element> {
        let raw = value.get();
        let place = (self.place_of)(raw.as_ptr().addr() - self.text.as_ptr().addr());
        self.elements += 1;
        if depth == DEEPEST {
            return Err(too_deep(&place));
        }
        if self.elements > MOST_ELEMENTS {
            return Err(too_many(&place));
        }
        let mut element = Element::new(name, place.clone());
        let invalid = |error| place.error(format!("this is not valid JSON: {error}"));
        let mut children = Vec::new();
        if raw.starts_with('{') {
            let mut parser = serde_json::Deserializer::from_str(raw);
            children = parser.deserialize_map(Members).map_err(invalid)?;
        } else if raw.starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(raw).map_err(invalid)?;
            children.extend(items.into_iter().map(|item| (String::new(), item)));
        } else if raw.starts_with('"') {
            element.text = serde_json::from_str(raw).map_err(invalid)?;
        } else if raw != "null" {
            element.text = raw.to_owned();
        }
        for (name, child) in children {
            element.children.push(self.element(&name, child, depth + 1)?);
        }
        Ok(element)
    }
}

struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> std::result::Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
