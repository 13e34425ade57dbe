//! An object without its `managedFields`. Any user can put a time there that cannot be decoded, and
//! one such object would fail every listing.

use std::borrow::Cow;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error};
use serde_json::Value;

#[derive(Clone, Debug)]
pub(crate) struct Trimmed<Kind>(pub(crate) Kind);

impl<'de, Kind: DeserializeOwned> Deserialize<'de> for Trimmed<Kind> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(deserializer)?;
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.remove("managedFields");
        }
        serde_json::from_value(object).map(Self).map_err(Error::custom)
    }
}

impl<Kind: Resource<DynamicType = ()>> Resource for Trimmed<Kind> {
    type DynamicType = ();
    type Scope = Kind::Scope;

    fn kind(_: &()) -> Cow<'_, str> {
        Kind::kind(&())
    }

    fn group(_: &()) -> Cow<'_, str> {
        Kind::group(&())
    }

    fn version(_: &()) -> Cow<'_, str> {
        Kind::version(&())
    }

    fn plural(_: &()) -> Cow<'_, str> {
        Kind::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    #[test]
    fn the_last_second_of_year_9999_fails_no_listing() {
        let text =
            r#"{"metadata": {"name": "a", "managedFields": [{"time": "9999-12-31T23:59:59Z"}]}}"#;
        assert!(serde_json::from_str::<Pod>(text).is_err());
        let Trimmed::<Pod>(pod) = serde_json::from_str(text).unwrap();
        assert_eq!(pod.metadata.name.as_deref(), Some("a"));
    }
}
