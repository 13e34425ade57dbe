//! Backups.

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use tokio_util::io::ReaderStream;
use utoipa_axum::routes;

use super::Routes;
use crate::asker::Asker;
use crate::problem::Problem;

const PIECE: usize = 256 << 10;

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(backup))
}

/// Make a backup, for `apportion restore`. It holds every secret, so it is only for root and the server's own user.
#[utoipa::path(post, path = "/v1/backups", responses((status = 200, content_type = "application/vnd.sqlite3")))]
async fn backup(session: Asker) -> Result<impl IntoResponse, Problem> {
    let (file, length) = session.backup().await?;
    let body = Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from(file), PIECE));
    let kind = "application/vnd.sqlite3".to_owned();
    Ok(([(header::CONTENT_TYPE, kind), (header::CONTENT_LENGTH, length.to_string())], body))
}
