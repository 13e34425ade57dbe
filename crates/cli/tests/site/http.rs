//! A client of a site's HTTP API.

use serde_json::Value;
use ureq::http::{Request, Response};
use ureq::{Agent, Body};

use super::Site;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) url: String,
    pub(crate) token: String,
    agent: Agent,
}

impl Site {
    /// With a new token, made with these options.
    pub(crate) fn api(&self, options: &str) -> Api {
        self.api_with(self.run(&format!("token create {options}")).ok().trim())
    }

    pub(crate) fn api_with(&self, token: &str) -> Api {
        let url = self.run("web").ok().split_once("/#").unwrap().0.to_owned();
        let agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        Api { url, token: token.to_owned(), agent }
    }
}

impl Api {
    /// `line` is a method and a path.
    pub(crate) fn send(
        &self,
        line: &str,
        headers: &[(&str, &str)],
        body: &Value,
    ) -> Response<Body> {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.header("Authorization", format!("Bearer {}", self.token));
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        match body {
            Value::Null => self.agent.run(request.body(()).unwrap()).unwrap(),
            body => self.agent.run(request.body(body.to_string()).unwrap()).unwrap(),
        }
    }

    pub(crate) fn call(&self, line: &str, body: &Value) -> (u16, Value) {
        let mut response = self.send(line, &[], body);
        (
            response.status().as_u16(),
            serde_json::from_reader(response.body_mut().as_reader()).unwrap(),
        )
    }

    #[track_caller]
    pub(crate) fn ok(&self, line: &str, body: &Value) -> Value {
        let (status, answer) = self.call(line, body);
        assert!((200..300).contains(&status), "{line}: {status} {answer}");
        answer
    }

    #[track_caller]
    pub(crate) fn refused(&self, line: &str, body: &Value, status: u16, cause: &str) {
        let answer = self.call(line, body);
        assert!(
            answer.0 == status && answer.1["error"]["message"].as_str().unwrap().contains(cause),
            "{answer:?}"
        );
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.ok(&format!("GET {path}"), &Value::Null)
    }

    pub(crate) fn status(&self, path: &str) -> u16 {
        self.send(&format!("GET {path}"), &[], &Value::Null).status().as_u16()
    }

    #[track_caller]
    pub(crate) fn text(&self, path: &str) -> String {
        let mut response = self.send(&format!("GET {path}"), &[], &Value::Null);
        let text = response.body_mut().read_to_string().unwrap();
        assert_eq!(response.status(), 200, "{path}: {text}");
        text
    }

    /// The items of all pages. `path` has a query.
    pub(crate) fn all(&self, path: &str) -> Vec<Value> {
        let (mut items, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("{path}{cursor}"));
            items.extend(page["items"].as_array().unwrap().iter().cloned());
            let Some(next) = page["next"].as_u64() else { return items };
            cursor = format!("&cursor={next}");
        }
    }
}
