//! Deserializes the objects of a request, with errors that name the wrong field. OpenAI calls the
//! path of a field, such as `input[2].role`, its `param`.
//!
//! Serde forgets the path inside an enum. So the items of `input` and the parts of a content stay
//! `Json` at first, and each is deserialized when its path is known.

use fulmen_decision::json::Json;
use fulmen_decision::{RequestError, explain_wrong_field};
use serde::de::DeserializeOwned;

use crate::api_error::{ApiError, MAX_QUOTED_NAME_CHARS, ParamProblem, first_chars};

/// The `param` of an error about the request as a whole.
const BODY_PARAM: &str = "body";

type SerdeError = serde_path_to_error::Error<serde_json::Error>;

pub fn invalid_param(param: &str, problem: ParamProblem) -> ApiError {
    ApiError::InvalidParam {
        param: param.into(),
        problem,
    }
}

/// Deserializes a whole body. A wrong setting gets the same error as on `/v1/systemone`.
pub fn deserialize_body<T: DeserializeOwned>(body: &Json) -> Result<T, ApiError> {
    require_object(BODY_PARAM, body)?;
    serde_path_to_error::deserialize(body).map_err(|error| {
        match explain_wrong_field(body, error.path()) {
            Some(wrong_setting @ RequestError::Setting(_)) => wrong_setting.into(),
            _ => schema_error("", error),
        }
    })
}

/// Deserializes the object whose path in the request is `param`.
pub fn deserialize_param<T: DeserializeOwned>(param: &str, object: Json) -> Result<T, ApiError> {
    require_object(param, &object)?;
    serde_path_to_error::deserialize(&object).map_err(|error| schema_error(param, error))
}

/// Serde would also take a list for an object's fields, in the order of their declaration.
fn require_object(param: &str, value: &Json) -> Result<(), ApiError> {
    match value {
        Json::Object(_) => Ok(()),
        _ => Err(invalid_param(param, ParamProblem::NotAnObject)),
    }
}

/// `param` is the path of the object that serde refused. The whole body has the empty path.
fn schema_error(param: &str, error: SerdeError) -> ApiError {
    let inner_path = first_chars(error.path(), MAX_QUOTED_NAME_CHARS);
    let full_path = format!("{param}.{}", inner_path.trim_matches('.'));
    let full_path = match full_path.trim_matches('.') {
        "" => BODY_PARAM,
        path => path,
    };
    invalid_param(full_path, ParamProblem::Schema(error.into_inner()))
}
