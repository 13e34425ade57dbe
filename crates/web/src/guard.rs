//! Stands before every route, so that none can be left open by an oversight.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use apportion_server::{Ration, Session};
use apportion_trust::peer;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use tokio::sync::Semaphore;

use crate::certificate::Certificate;
use crate::connections::Connection;
use crate::problem::Problem;
use crate::{State, mesos, pages};

const MOST_CONNECTIONS_PER_USER: usize = 256;
/// One user may read a thousand times a second, and twice that many times at once.
const COST_OF_READ: Duration = Duration::from_millis(1);
const READS_AT_ONCE: Duration = Duration::from_secs(2);

pub(crate) struct Guard {
    host: String,
    url: Uri,
    certificate: Option<Arc<Certificate>>,
    /// It is on loopback, with neither a certificate nor a proxy.
    is_bare: bool,
    /// By uid.
    allowances: Mutex<BTreeMap<u32, (Arc<Semaphore>, Ration)>>,
}

pub(crate) fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

impl Guard {
    pub(crate) fn new(
        host: String,
        url: Uri,
        certificate: Option<Arc<Certificate>>,
        is_bare: bool,
    ) -> Self {
        Self { host, url, certificate, is_bare, allowances: Mutex::default() }
    }

    /// Any port will do, since a tunnel changes it.
    fn is_ours(&self, host: &str, local: IpAddr) -> bool {
        let bare = host.trim_matches(['[', ']']);
        let mut names = ["localhost", &self.host].into_iter().chain(self.url.host());
        names.any(|name| name.eq_ignore_ascii_case(host))
            || bare.parse::<IpAddr>().is_ok_and(|it| it.is_loopback() || it == local)
            || self.certificate.as_ref().is_some_and(|it| it.is_for(bare))
    }

    /// Refuses what another site's page made a browser send, also by having its own name lead here.
    fn check_source(&self, headers: &HeaderMap, local: IpAddr) -> Result<(), Problem> {
        let host = text(headers, header::HOST).and_then(|it| it.parse::<Authority>().ok());
        let host = host.filter(|it| self.is_ours(it.host(), local)).ok_or_else(|| {
            let message = "the Host header does not name this server; its administrator can add a name with --web-url";
            Problem::new(StatusCode::FORBIDDEN, "foreign_host", message)
        })?;
        let is_own = |origin: Uri| {
            origin.authority().is_some_and(|it| *it == host || Some(it) == self.url.authority())
        };
        // A link from elsewhere carries no token, and so gets only the page that asks for one.
        let is_link = text(headers, "sec-fetch-mode") == Some("navigate")
            && !headers.contains_key(header::AUTHORIZATION);
        let is_foreign = text(headers, header::ORIGIN)
            .is_some_and(|it| !it.parse().is_ok_and(is_own))
            || text(headers, "sec-fetch-site")
                .is_some_and(|it| !is_link && !["same-origin", "none"].contains(&it));
        match is_foreign {
            true => Err(Problem::new(
                StatusCode::FORBIDDEN,
                "cross_site",
                "requests from other sites' pages are refused",
            )),
            false => Ok(()),
        }
    }

    /// Anyone here can take the port while the server is down, and be sent the tokens of programs
    /// that go on calling. So those must be of no use to them.
    fn check_bearer(&self, session: &Session, connection: &Connection) -> Result<(), Problem> {
        let may_bear = |uid| uid == session.credentials().uid || peer::is_privileged(uid);
        if !self.is_bare
            || !session.has_lasting_powers()
            || connection.owner().is_some_and(may_bear)
        {
            return Ok(());
        }
        let message = format!(
            "without TLS, this token works only for processes of {}; make one as the user who will use it",
            session.user()
        );
        Err(Problem::new(StatusCode::FORBIDDEN, "forbidden", message))
    }

    fn check_allowance(
        &self,
        session: &Session,
        connection: &Connection,
        is_read: bool,
    ) -> Result<(), Problem> {
        let mut allowances = self.allowances.lock().expect("a panic ends the process");
        let fresh =
            || (Arc::new(Semaphore::new(MOST_CONNECTIONS_PER_USER)), Ration::new(1, READS_AT_ONCE));
        let (connections, reads) =
            allowances.entry(session.credentials().uid).or_insert_with(fresh);
        if connection.permit.get().is_none() {
            let permit = Arc::clone(connections).try_acquire_owned();
            let permit = permit.map_err(|_| {
                Problem::busy(format!("you already have {MOST_CONNECTIONS_PER_USER} connections"))
            })?;
            connection.permit.get_or_init(|| permit);
        }
        if is_read && !reads.delay().is_zero() {
            return Err(Problem::busy("you are asking more than 1000 times a second"));
        }
        reads.spend(if is_read { COST_OF_READ } else { Duration::ZERO });
        Ok(())
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret.trim())
}

/// Mesos's clients send a name and a password. The token says who they are, whatever the name.
fn password(headers: &HeaderMap) -> Option<String> {
    let pair = BASE64_STANDARD
        .decode(text(headers, header::AUTHORIZATION)?.strip_prefix("Basic ")?)
        .ok()?;
    Some(str::from_utf8(&pair).ok()?.split_once(':')?.1.to_owned())
}

pub(crate) async fn guard(
    app: State,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: Request,
    next: Next,
) -> Result<Response, Problem> {
    app.guard.check_source(request.headers(), connection.local_address())?;
    let is_read = [Method::GET, Method::HEAD].contains(request.method());
    let wants_page = is_read
        && text(request.headers(), header::ACCEPT).is_some_and(|it| it.contains("text/html"));
    let password = password(request.headers()).filter(|_| request.uri().path() == mesos::PATH);
    let secret = match (request.uri().path(), bearer(request.headers()).or(password.as_deref())) {
        ("/health/live", _) if is_read => return Ok("ok\n".into_response()),
        ("/health/ready", _) if is_read => {
            return Ok(app.entrance.readiness().map(|()| "ok\n")?.into_response());
        }
        (_, None) if wants_page => {
            return Ok((StatusCode::UNAUTHORIZED, pages::shell()).into_response());
        }
        (_, None) => {
            let message = "send a token as `Authorization: Bearer TOKEN`; `apportion token create` prints one";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, "unauthenticated", message));
        }
        ("/sign-in", Some(code)) if request.method() == Method::POST => {
            let code = code.to_owned();
            return Ok(Json(json!({ "token": app.entrance.redeem(&code).await? })).into_response());
        }
        (_, Some(secret)) => secret.to_owned(),
    };
    let session = app.entrance.admit(&secret).await?;
    app.guard.check_bearer(&session, &connection)?;
    app.guard.check_allowance(&session, &connection, is_read)?;
    request.extensions_mut().insert(session);
    Ok(next.run(request).await)
}
