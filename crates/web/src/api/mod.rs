//! The routes under `/v1`, and the OpenAPI document that is made from them.

mod administration;
mod backup;
mod cluster;
mod events;
mod jobs;
mod log;
mod paging;
pub(crate) mod policy;
mod quantity;
pub(crate) mod report;
mod steps;
pub(crate) mod submission;
mod tokens;

use std::sync::Arc;

use apportion_api::RELEASE;
use axum::routing::get;
use axum::{Json, Router};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;

pub(crate) use self::jobs::StateChoice;
use crate::App;
use crate::problem::Problem;

type Routes = OpenApiRouter<Arc<App>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Apportion", description = "Times are seconds since 1970. Amounts are CPUs, bytes and counts."),
    components(schemas(Problem)),
    security(("token" = []))
)]
struct Document;

/// What was done, in words.
#[derive(Serialize, ToSchema)]
struct Done {
    done: String,
}

pub(crate) fn router() -> Router<Arc<App>> {
    let groups = [
        (
            "jobs",
            submission::routes().merge(jobs::routes()).merge(log::routes()).merge(steps::routes()),
        ),
        ("cluster", cluster::routes().merge(events::routes()).merge(report::routes())),
        ("policy", policy::routes()),
        ("administration", administration::routes().merge(backup::routes())),
        ("tokens", tokens::routes()),
    ];
    let mut all = Routes::with_openapi(Document::openapi());
    for (tag, mut routes) in groups {
        complete(routes.get_openapi_mut(), tag);
        all = all.merge(routes);
    }
    let (router, mut document) = all.split_for_parts();
    (document.info.version, document.info.license) = (RELEASE.to_owned(), None);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let mut document = serde_json::to_value(document).expect("it is made for JSON");
    state_ranges(&mut document);
    let document = Arc::new(document);
    router.route("/v1/openapi.json", get(async move || Json(document)))
}

/// Gives each operation its tag, and the errors that any may have.
fn complete(document: &mut utoipa::openapi::OpenApi, tag: &str) {
    let errors =
        [("4XX", "The request is at fault."), ("503", "It cannot be done now, but may be later.")];
    for item in document.paths.paths.values_mut() {
        for operation in
            [&mut item.get, &mut item.post, &mut item.put, &mut item.patch, &mut item.delete]
                .into_iter()
                .flatten()
        {
            operation.tags = Some(vec![tag.to_owned()]);
            for (status, description) in errors {
                let content = Content::new(Some(Ref::from_schema_name(Problem::name())));
                let response = ResponseBuilder::new()
                    .description(description)
                    .content("application/json", content);
                operation.responses.responses.insert(status.to_owned(), response.build().into());
            }
        }
    }
}

/// The generator describes an unsigned number as the signed one of its width.
fn state_ranges(schema: &mut Value) {
    let largest = match schema["format"].as_str().filter(|_| schema["minimum"] == 0) {
        Some("int32") => Some(("uint32", u32::MAX.into())),
        Some("int64") => Some(("uint64", u64::MAX)),
        _ => None,
    };
    match (largest, schema) {
        (Some((format, largest)), schema) => {
            let largest = schema["maximum"].as_u64().unwrap_or(largest);
            (schema["format"], schema["maximum"]) = (format.into(), largest.into())
        }
        (None, Value::Object(fields)) => fields.values_mut().for_each(state_ranges),
        (None, Value::Array(items)) => items.iter_mut().for_each(state_ranges),
        _ => {}
    }
}

/// Python's libraries write a boolean in a query with a capital.
fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    String::deserialize(deserializer)?.to_lowercase().parse().map_err(D::Error::custom)
}
