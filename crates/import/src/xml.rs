//! Reads XML, within limits that no file can get round.

use roxmltree::{Node, ParsingOptions};
use xmlparser::{ElementEnd, Token, Tokenizer};

use crate::element::{DEEPEST, Element, MOST_ELEMENTS, too_deep, too_many};
use crate::source::{Error, Result, Source};

const MOST_ATTRIBUTES: usize = 64;

pub(crate) fn read(source: &Source) -> Result<Element> {
    let text = source.text.trim_start();
    let reader = Reader { source, skipped: source.text.len() - text.len() };
    reader.check_limits(text)?;
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = roxmltree::Document::parse_with_options(text, options).map_err(|error| {
        let row = match error {
            roxmltree::Error::UnclosedRootNode
            | roxmltree::Error::UnexpectedEndOfStream
            | roxmltree::Error::NoRootNode => text.lines().count(),
            _ => error.pos().row as usize,
        };
        reader.malformed(row, &error)
    })?;
    reader.element(document.root_element())
}

struct Reader<'a> {
    source: &'a Source,
    /// The blank bytes before the declaration, which XML forbids and people leave.
    skipped: usize,
}

impl Reader<'_> {
    /// The parser recurses and expands entities, so a tokenizer that does neither goes first.
    fn check_limits(&self, text: &str) -> Result<()> {
        let (mut open, mut latest, mut elements, mut attributes) = (Vec::new(), "", 0, 0);
        for token in Tokenizer::from(text) {
            let token = token.map_err(|error| self.malformed(error.pos().row as usize, &error))?;
            let place = || self.source.place_of(self.skipped + token.span().start());
            match token {
                Token::EntityDeclaration { .. } => {
                    return Err(
                        place().error("XML entities are not expanded: write their text out")
                    );
                }
                Token::ElementStart { .. } if open.len() == DEEPEST => {
                    return Err(too_deep(&place()));
                }
                Token::ElementStart { .. } if elements == MOST_ELEMENTS => {
                    return Err(too_many(&place()));
                }
                Token::ElementStart { local, .. } => {
                    (latest, elements, attributes) = (local.as_str(), elements + 1, 0)
                }
                Token::Attribute { .. } if attributes == MOST_ATTRIBUTES => {
                    let cause = format!("an element may have at most {MOST_ATTRIBUTES} attributes");
                    return Err(place().error(cause));
                }
                Token::Attribute { .. } => attributes += 1,
                Token::ElementEnd { end: ElementEnd::Open, .. } => open.push(latest),
                Token::ElementEnd { end: ElementEnd::Close(_, name), .. } => {
                    // The tokenizer would go on, and blame a later line.
                    if let Some(other) = open.pop().filter(|&it| it != name.as_str()) {
                        let cause = format!(
                            "this is not well-formed XML: </{name}> comes while <{other}> is open"
                        );
                        return Err(place().error(cause));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn malformed(&self, row: usize, error: &dyn std::fmt::Display) -> Error {
        let line = self.source.place_of(self.skipped).line + row.max(1) - 1;
        let place = self.source.place(line);
        let text = self.source.text.lines().nth(line - 1).unwrap_or_default();
        let unrendered = place.check_rendered(text).err();
        unrendered.unwrap_or_else(|| place.error(format!("this is not well-formed XML: {error}")))
    }

    fn element(&self, node: Node) -> Result<Element> {
        let place = |node: Node| self.source.place_of(self.skipped + node.range().start);
        let mut element = Element::new(node.tag_name().name(), place(node));
        for attribute in node.attributes() {
            element.place.check_rendered(attribute.value())?;
            element.attributes.push((attribute.name().to_owned(), attribute.value().to_owned()));
        }
        for child in node.children() {
            if child.is_element() {
                element.children.push(self.element(child)?);
            } else if let Some(text) = child.text().filter(|_| child.is_text()) {
                if element.name != "description" {
                    place(child).check_rendered(text)?;
                }
                element.text += text;
            }
        }
        Ok(element)
    }
}
