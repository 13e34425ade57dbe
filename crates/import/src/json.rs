//! Reads JSON, keeping the line of each value and every key that is repeated.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::element::{DEEPEST, Element, MOST_ELEMENTS, too_deep, too_many};
use crate::source::{Place, Result};

/// `place_of` says where a byte of the text is.
pub(crate) fn read(text: &str, place_of: &dyn Fn(usize) -> Place) -> Result<Element> {
    check_limits(text, place_of)?;
    let whole: &RawValue = serde_json::from_str(text).map_err(|error| {
        let before = text.split_inclusive('\n').take(error.line().saturating_sub(1));
        place_of(before.map(str::len).sum()).error(format!("this is not valid JSON: {error}"))
    })?;
    Reader { text, place_of }.element("", whole)
}

/// Each level is parsed by itself, to learn where its values are, so the limits come first.
fn check_limits(text: &str, place_of: &dyn Fn(usize) -> Place) -> Result<()> {
    let (mut depth, mut elements, mut in_string) = (0_usize, 0, false);
    let mut bytes = text.bytes().enumerate();
    while let Some((offset, byte)) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => _ = bytes.next(),
            (false, b'[' | b'{') => (depth, elements) = (depth + 1, elements + 1),
            (false, b']' | b'}') => depth = depth.saturating_sub(1),
            (false, b',') => elements += 1,
            _ => {}
        }
        if depth > DEEPEST {
            return Err(too_deep(&place_of(offset)));
        }
        if elements > MOST_ELEMENTS {
            return Err(too_many(&place_of(offset)));
        }
    }
    Ok(())
}

struct Reader<'a> {
    text: &'a str,
    place_of: &'a dyn Fn(usize) -> Place,
}

impl Reader<'_> {
    fn element(&self, name: &str, value: &RawValue) -> Result<Element> {
        let raw = value.get();
        let place = (self.place_of)(raw.as_ptr().addr() - self.text.as_ptr().addr());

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
            element.children.push(self.element(&name, child)?);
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
