//! Amounts and lengths of time, read by the readers of the command line's options.

use apportion_front::values;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::problem::Problem;

/// A number of CPUs, bytes or seconds; or a text as the command line takes it, such as `4GiB` or `90m`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a number, or a text such as 4GiB or 90m")]
pub(super) enum Quantity {
    Number(f64),
    Text(String),
}

pub(super) fn read<T>(
    field: &str,
    text: &str,
    reader: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, Problem> {
    reader(text).map_err(|cause| Problem::refused(format!("{field}: {cause}")))
}

impl Quantity {
    fn text(&self, unit: &str) -> String {
        match self {
            Self::Number(number) => format!("{number}{unit}"),
            Self::Text(text) => text.clone(),
        }
    }

    pub(super) fn amount(
        &self,
        field: &str,
        reader: impl FnOnce(&str) -> Result<u64, String>,
    ) -> Result<u64, Problem> {
        read(field, &self.text(""), reader)
    }

    pub(super) fn milliseconds(&self, field: &str) -> Result<u64, Problem> {
        read(field, &self.text("s"), values::milliseconds)
    }
}

pub(super) fn amount(
    field: &str,
    stated: Option<Quantity>,
    reader: impl FnOnce(&str) -> Result<u64, String>,
) -> Result<Option<u64>, Problem> {
    stated.map(|it| it.amount(field, reader)).transpose()
}

pub(super) fn milliseconds(field: &str, stated: Option<Quantity>) -> Result<Option<u64>, Problem> {
    stated.map(|it| it.milliseconds(field)).transpose()
}
