//! Constant expressions, such as `(2 * 60) + 30`, which HTCondor takes wherever it takes a number.

use crate::value::{Parsed, shortened};

const DEEPEST: usize = 64;
const CONSTANTS: [(&str, f64); 4] = [("true", 1.0), ("false", 0.0), ("yes", 1.0), ("no", 0.0)];

pub(super) fn evaluate(text: &str, variables: &[(&str, f64)]) -> Parsed<f64> {
    let mut parser = Parser { rest: text.trim(), variables };
    let result = parser.sum(0).filter(|it| it.value.is_finite() && parser.rest.is_empty());
    let cause =
        || format!("{:?} is not a number, nor arithmetic on numbers", shortened(text.trim(), 60));
    result.map(|it| it.value).ok_or_else(cause)
}

#[derive(Clone, Copy)]
struct Number {
    value: f64,
    /// Dividing one integer by another drops the remainder.
    is_integer: bool,
}

struct Parser<'a> {
    rest: &'a str,
    variables: &'a [(&'a str, f64)],
}

impl Parser<'_> {
    fn take(&mut self, symbols: &str) -> Option<char> {
        let symbol = self.rest.chars().next().filter(|&it| symbols.contains(it))?;
        self.rest = self.rest[1..].trim_start();
        Some(symbol)
    }

    fn sum(&mut self, depth: usize) -> Option<Number> {
        self.chain("+-", |parser| parser.chain("*/", |parser| parser.operand(depth)))
    }

    fn chain(
        &mut self,
        symbols: &str,
        operand: impl Fn(&mut Self) -> Option<Number>,
    ) -> Option<Number> {
        let mut left = operand(self)?;
        while let Some(symbol) = self.take(symbols) {
            let right = operand(self)?;
            left.is_integer &= right.is_integer;
            left.value = match symbol {
                '+' => left.value + right.value,
                '-' => left.value - right.value,
                '*' => left.value * right.value,
                _ if left.is_integer => (left.value / right.value).trunc(),
                _ => left.value / right.value,
            };
        }
        Some(left)
    }

    fn operand(&mut self, depth: usize) -> Option<Number> {
        match self.take("(-!") {
            _ if depth == DEEPEST => None,
            Some('(') => self.sum(depth + 1).filter(|_| self.take(")").is_some()),
            Some('-') => self.operand(depth + 1).map(|it| Number { value: -it.value, ..it }),
            Some(_) => {
                self.operand(depth + 1).map(|it| Number { value: f64::from(it.value == 0.0), ..it })
            }
            None => self.word(),
        }
    }

    fn word(&mut self) -> Option<Number> {
        let (is_number, mut previous) = (!self.rest.starts_with(char::is_alphabetic), ' ');
        let after = self.rest.trim_start_matches(|it: char| {
            let is_exponent = is_number && "eE".contains(std::mem::replace(&mut previous, it));
            it.is_ascii_alphanumeric() || it == '.' || (is_exponent && "+-".contains(it))
        });
        let word = &self.rest[..self.rest.len() - after.len()];
        self.rest = after.trim_start();
        let known =
            self.variables.iter().chain(&CONSTANTS).find(|it| it.0.eq_ignore_ascii_case(word));
        let value = known.map(|it| it.1).or_else(|| word.parse().ok())?;
        Some(Number { value, is_integer: word.bytes().all(|it| it.is_ascii_digit()) })
    }
}
