//! Tells what a failed request means: try again, give up the step, or end the run.

use reqwest::header::HeaderMap;
use serde_json::Value;
use std::time::{Duration, SystemTime};

/// Enough for a provider's message, but not for a proxy's whole error page.
const MESSAGE_CHARS: usize = 600;

/// Codes and phrases, in lower case, with which providers say that the money has run out.
const NO_CREDIT: &[&str] = &[
    "insufficient_quota",
    "credit_balance_exhausted",
    "spend_limit_exceeded",
    "spend_limit_reached",
    "organization_usage_limit_exceeded",
    "credit balance is too low",
    "billing_hard_limit_reached",
    "usage_limit_reached",
    "api usage limits",
];

/// Those with which they say that there is no such model.
const NO_MODEL: &[&str] = &[
    "model_not_found",
    "model_decommissioned",
    "deploymentnotfound",
    "not a valid model",
    "invalid model",
    "unknown model",
    "model not exist",
    "model identifier is invalid",
    "no endpoints found for",
];

/// Those with which they complain of what the model wrote.
const MALFORMED: &[&str] = &[
    "tool_use_failed",
    "json_validate_failed",
    "output_parse_failed",
    "error parsing tool call",
    "failed to parse tool call",
];

/// Those with which they say that a prompt does not fit.
const TOO_LONG: &[&str] = &[
    "context length",
    "context_length",
    "context window",
    "context size",
    "context limit",
    "prompt is too long",
    "input is too long",
    "maximum prompt length",
    "exceeds the maximum number of tokens",
    "max_model_len",
    "reduce the length",
    "`inputs` tokens",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    /// The key is wrong or may not use the model.
    Key,
    /// The account has no credit or quota left.
    Quota,
    /// Too many requests or tokens for now.
    RateLimit,
    /// The server has too much to do.
    Overload,
    /// Another fault that may pass.
    Passing,
    /// The connection broke, the stream ended early, or a gateway stopped waiting for it.
    Broken,
    /// No connection could be made.
    Unreachable,
    /// The server fell silent.
    Silence,
    /// The server has no such model, or no longer.
    Missing,
    /// The model wrote something that its server could not read. Another try may do better.
    Malformed,
    /// The server does not take the request as it is.
    Rejected,
    /// Every route to the model costs more than was reserved.
    Dear,
    /// Sending the same request again would not help.
    Final,
}

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub cause: Cause,
    /// It may be shown once it is [masked](Self::masked).
    pub message: String,
    /// How long the server asks us to wait.
    pub wait: Option<Duration>,
    /// All that the server said, in lower case.
    body: String,
}

impl Fault {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), wait: None, body: String::new() }
    }

    /// An error that came with a 200.
    pub fn in_stream(error: &Value) -> Self {
        Self::of_response(status_in(error), &error.to_string(), &HeaderMap::new())
    }

    /// Makes the message one short line. Keys are masked first, so that none is cut in two.
    pub fn masked(self, redact: impl Fn(String) -> String) -> Self {
        let message = redact(self.message);
        let words = message.split_whitespace().flat_map(|word| [" ", word]).flat_map(str::chars);
        Self { message: words.skip(1).take(MESSAGE_CHARS).collect(), ..self }
    }

    pub fn mentions(&self, words: &[&str]) -> bool {
        words.iter().any(|word| self.body.contains(word))
    }

    /// Whether it has this name as a whole word.
    pub fn names(&self, name: &str) -> bool {
        let mut words = self.body.split(|c: char| !c.is_alphanumeric() && c != '_');
        words.any(|word| word.eq_ignore_ascii_case(name))
    }

    /// Whether a shorter prompt may be taken.
    pub fn is_overflow(&self) -> bool {
        matches!(self.cause, Cause::Rejected | Cause::Final)
            && (self.mentions(TOO_LONG) || self.message.starts_with("HTTP 413"))
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.cause, Cause::RateLimit | Cause::Overload)
    }

    /// Whether other requests to the model would probably meet it too.
    pub fn is_outage(&self) -> bool {
        !matches!(self.cause, Cause::Malformed | Cause::Rejected | Cause::Dear | Cause::Final)
    }

    pub fn of_response(status: u16, body: &str, headers: &HeaderMap) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        // Gemini may put its error in a list.
        let json = json.get(0).unwrap_or(&json);
        let error = json.get("error").unwrap_or(json);
        let wait = retry_after(headers).or_else(|| retry_delay(error));
        let text = body.to_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));

        let cause = match status {
            _ if says(NO_CREDIT) => Cause::Quota,
            400 if says(&["failed_precondition"]) && says(&["billing"]) => Cause::Quota,
            401 => Cause::Key,
            400 if says(&["api_key_invalid"]) => Cause::Key,
            400 | 422 | 500 if says(MALFORMED) => Cause::Malformed,
            404 if says(&["max price", "max_price"]) => Cause::Dear,
            400 | 403 | 404 | 410 if says(NO_MODEL) => Cause::Missing,
            404 | 410 if says(&["model"]) && !says(&["endpoint", "v1/responses"]) => Cause::Missing,
            // OpenRouter's answer to flagged input.
            403 if says(&["moderation", "flagged"]) => Cause::Final,
            403 => Cause::Key,
            402 if wait.is_none() => Cause::Quota,
            // Gemini names the quota, and suggests a short wait even for a daily one.
            429 if says(&["perday"]) => Cause::Quota,
            // More tokens than a whole minute allows.
            429 if says(&["request too large"]) => Cause::Final,
            402 | 429 => Cause::RateLimit,
            // llama.cpp's answer to an image for a model without vision.
            500 if says(&["input is not supported"]) => Cause::Rejected,
            503 | 529 => Cause::Overload,
            // 524 is Cloudflare's 504.
            504 | 524 => Cause::Broken,
            408 | 409 | 500.. => Cause::Passing,
            400 | 404 | 422 => Cause::Rejected,
            _ => Cause::Final,
        };
        let cause = match (header(headers, "x-should-retry"), cause) {
            (Some("true"), Cause::Final | Cause::Rejected) => Cause::Passing,
            (Some("false"), Cause::RateLimit) => Cause::Quota,
            (Some("false"), Cause::Overload | Cause::Passing) => Cause::Final,
            _ => cause,
        };
        let said = error["message"].as_str().or(error.as_str()).unwrap_or(body);
        Self { cause, message: format!("HTTP {status}: {said}"), wait, body: text }
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let cause = if error.is_connect() { Cause::Unreachable } else { Cause::Broken };
        // The outer errors quote the URL, which may hold a secret.
        let error = error.without_url();
        let mut root: &dyn std::error::Error = &error;
        while let Some(source) = root.source() {
            root = source;
        }
        Self::new(cause, root.to_string())
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Cause::Broken, format!("the answer is garbled: {error}"))
    }
}

impl From<tokio::time::error::Elapsed> for Fault {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::new(Cause::Silence, "no answer")
    }
}

/// The status that an error inside a stream would have had by itself.
fn status_in(body: &Value) -> u16 {
    let error = body.get("error").unwrap_or(body);
    let named = |name: &Value| match name.as_str()? {
        "authentication_error" | "invalid_api_key" => Some(401),
        "context_length_exceeded" | "data_residency_mismatch" => Some(400),
        name if name.starts_with("invalid_")
            || name.contains("policy")
            || name.contains("image") =>
        {
            Some(400)
        }
        "not_found_error" | "model_not_found" => Some(404),
        "billing_error" => Some(402),
        "permission_error" => Some(403),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        "overloaded_error" | "server_is_overloaded" | "service_unavailable" => Some(529),
        _ => None,
    };
    let numbered = error["code"].as_u64().and_then(|code| code.try_into().ok());
    numbered.or_else(|| named(&error["code"])).or_else(|| named(&error["type"])).unwrap_or(500)
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.trim().parse().ok()?).ok()
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let exact = header(headers, "retry-after-ms").and_then(seconds).map(|wait| wait / 1000);
    exact.or_else(|| {
        let text = header(headers, "retry-after")?;
        seconds(text).or_else(|| {
            httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()
        })
    })
}

/// Gemini puts the wait in the body.
fn retry_delay(error: &Value) -> Option<Duration> {
    let delay = error["details"].as_array()?.iter().find_map(|it| it["retryDelay"].as_str())?;
    seconds(delay.strip_suffix('s')?)
}

#[cfg(test)]
mod tests {
    use super::{Cause::*, *};

    #[test]
    fn fuzz_any_refusal_gives_one_short_line_and_a_wait_that_was_asked_for() {
        let examples = [
            "2.5\n{\"error\":{\"message\":\"slow\\ndown\",\"code\":429,\"type\":\"rate_limit_error\"}}",
            "Sun, 06 Nov 2094 08:49:37 GMT\n{\"error\":{\"details\":[{\"retryDelay\":\"7s\"}]}}",
        ];
        workflow_fuzz::text(2000, &examples, |text| {
            let (header, body) = text.split_once('\n').unwrap_or(("", text));
            let headers = header.parse().map(|value| (reqwest::header::RETRY_AFTER, value));
            let status = status_in(&serde_json::from_str(body).unwrap_or_default());
            let fault = Fault::of_response(status, body, &headers.into_iter().collect());
            let fault = fault.masked(|text| text);
            assert!(fault.message.chars().count() <= MESSAGE_CHARS);
            assert!(!fault.message.contains(['\n', '\r']));
            assert!(fault.wait.is_none() || !header.is_empty() || body.contains("retryDelay"));
            if let Ok(seconds) = header.parse::<u32>() {
                assert_eq!(fault.wait, Some(Duration::from_secs(seconds.into())));
            }
        });
    }

    fn fault(status: u16, body: &str, headers: &[(&'static str, &str)]) -> Fault {
        let headers =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Fault::of_response(status, body, &headers.collect())
    }

    #[test]
    fn responses_are_classified() {
        for (status, body, cause) in [
            (429, r#"{"error":{"type":"insufficient_quota"}}"#, Quota),
            (429, r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#, Quota),
            (
                429,
                r#"{"error":{"details":[{"quotaId":"GenerateRequestsPerDayPerProject"}]}}"#,
                Quota,
            ),
            (400, "Your credit balance is too low to access the API", Quota),
            (402, "", Quota),
            (400, r#"{"error":{"details":[{"reason":"API_KEY_INVALID"}]}}"#, Key),
            (403, "Your input was flagged", Final),
            (429, "Request too large for gpt-5", Final),
            (429, "slow down", RateLimit),
            (529, "", Overload),
            (502, "<html>", Passing),
            (504, "<html>", Broken),
            (400, "You have reached your specified workspace API usage limits.", Quota),
            (400, r#"{"error":{"code":"billing_hard_limit_reached"}}"#, Quota),
            (
                400,
                r#"[{"error":{"status":"FAILED_PRECONDITION","message":"Enable billing"}}]"#,
                Quota,
            ),
            (
                400,
                r#"{"error":{"status":"FAILED_PRECONDITION","message":"Wrong location"}}"#,
                Rejected,
            ),
            (404, r#"{"error":{"type":"not_found_error","message":"model: claude-1"}}"#, Missing),
            (400, "a/b is not a valid model ID", Missing),
            (404, "No endpoints found that support tool use for this model", Rejected),
            (400, r#"{"error":{"code":"tool_use_failed"}}"#, Malformed),
            (400, "`temperature` is deprecated for this model", Rejected),
            (307, "", Final),
        ] {
            assert_eq!(fault(status, body, &[]).cause, cause, "{status} {body}");
        }
        assert_eq!(fault(402, "", &[("retry-after", "1")]).cause, RateLimit);
        assert_eq!(fault(500, "", &[("x-should-retry", "false")]).cause, Final);
        assert_eq!(fault(400, "", &[("x-should-retry", "true")]).cause, Passing);
    }

    #[test]
    fn a_prompt_that_is_too_long_is_known_in_each_servers_words() {
        for (status, body) in [
            (400, r#"{"error":{"code":"context_length_exceeded"}}"#),
            (400, "prompt is too long: 210000 tokens > 200000 maximum"),
            (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
            (400, "request (9000 tokens) exceeds the available context size (8192 tokens)"),
            (400, "the input length exceeds the context length"),
            (413, "<html>"),
        ] {
            assert!(fault(status, body, &[]).is_overflow(), "{body}");
        }
        assert!(!fault(400, "`temperature` is deprecated", &[]).is_overflow());
    }

    #[test]
    fn every_form_of_wait_is_read() {
        let wait = |body, headers| fault(429, body, headers).wait.map(|wait| wait.as_millis());
        assert_eq!(wait("", &[("retry-after", "2"), ("retry-after-ms", "250")]), Some(250));
        assert_eq!(wait("", &[("retry-after", "1.5")]), Some(1500));
        assert_eq!(wait(r#"{"error":{"details":[{},{"retryDelay":"7s"}]}}"#, &[]), Some(7000));
        for bad in ["-1", "NaN", "1e99", "soon", "Sun, 06 Nov 1994 08:49:37 GMT"] {
            assert_eq!(fault(429, "", &[("retry-after", bad)]).wait, None, "{bad}");
        }
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(600));
        let seconds = fault(429, "", &[("retry-after", &date)]).wait.unwrap().as_secs();
        assert!((500..=600).contains(&seconds));
    }
}
