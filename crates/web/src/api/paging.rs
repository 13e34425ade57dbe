//! Every listing is given a page at a time.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::problem::Problem;

const USUAL_LIMIT: u32 = 100;
const LARGEST_LIMIT: u32 = 2000;

/// Part of a listing.
#[derive(Serialize, ToSchema)]
pub(super) struct Page<Item> {
    /// There may be few, or none, though more follow.
    pub(super) items: Vec<Item>,
    /// The `cursor` of the next page; null on the last.
    pub(super) next: Option<u64>,
}

#[derive(Clone, Copy, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub(super) struct Paging {
    /// The `next` of the page before.
    pub(super) cursor: Option<u64>,
    /// The most items to give.
    #[param(minimum = 1, maximum = 2000, default = 100)]
    pub(super) limit: Option<u32>,
}

impl Paging {
    pub(super) fn limit(self) -> Result<u32, Problem> {
        let limit =
            Some(self.limit.unwrap_or(USUAL_LIMIT)).filter(|it| (1..=LARGEST_LIMIT).contains(it));
        limit.ok_or_else(|| Problem::malformed(format!("limit must be from 1 to {LARGEST_LIMIT}")))
    }

    /// Of a listing that the server gives whole.
    pub(super) fn cut<Item>(self, all: Vec<Item>) -> Result<Page<Item>, Problem> {
        let (start, limit) = (self.cursor.unwrap_or(0), self.limit()?);
        let next = Some(start.saturating_add(limit.into())).filter(|&end| end < all.len() as u64);
        Ok(Page {
            items: all.into_iter().skip(start as usize).take(limit as usize).collect(),
            next,
        })
    }
}
