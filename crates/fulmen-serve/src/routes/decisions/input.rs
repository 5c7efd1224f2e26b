//! Turns a request's `input` into the record.
//!
//! A conversation is data that the model is asked about. So its system messages are part of the
//! record like any other, and never replace the system prompt of the model's contract.

use fulmen_decision::json::Json;
use serde::Deserialize;
use utoipa::ToSchema;

use super::content::{Content, ImageList, RecordObject};
use super::params::{deserialize_param, invalid_param};
use crate::api_error::{ApiError, ParamProblem};

/// What the questions are about: a string, or a conversation.
#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = "send a string, or a list of messages, tool calls and their outputs"
)]
pub enum DecisionInput {
    Text(String),
    #[schema(value_type = Vec<InputItem>)]
    Conversation(Vec<Json>),
}

/// A message, a call of a tool, or a tool's output.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum InputItem {
    Message(InputMessage),
    Tool(ToolItem),
}

/// One message of a conversation.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct InputMessage {
    #[serde(rename = "type")]
    _kind: Option<MessageType>,
    role: MessageRole,
    content: Content,
    /// Whether an assistant's message is `commentary` or its `final_answer`.
    phase: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum MessageType {
    Message,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum MessageRole {
    User,
    Assistant,
    System,
    Developer,
}

/// A call of a tool, or the output of the call with the same `call_id`. Its own `id` is ignored.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum ToolItem {
    FunctionCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        arguments: String,
        status: Option<String>,
        #[serde(rename = "id")]
        _id: Option<String>,
    },
    FunctionCallOutput {
        call_id: String,
        output: Content,
        status: Option<String>,
        #[serde(rename = "id")]
        _id: Option<String>,
    },
    CustomToolCall {
        call_id: String,
        namespace: Option<String>,
        name: String,
        input: String,
        status: Option<String>,
        #[serde(rename = "id")]
        _id: Option<String>,
    },
    CustomToolCallOutput {
        call_id: String,
        output: Content,
        status: Option<String>,
        #[serde(rename = "id")]
        _id: Option<String>,
    },
}

impl DecisionInput {
    /// Returns the record. Each image is moved to `images`.
    pub fn into_record(self, images: &mut ImageList) -> Result<Json, ApiError> {
        let items = match self {
            Self::Text(text) => return Ok(Json::String(text)),
            Self::Conversation(items) => items,
        };
        if items.is_empty() {
            return Err(invalid_param("input", ParamProblem::EmptyInput));
        }
        let mut messages = Vec::with_capacity(items.len());
        for (index, item) in items.into_iter().enumerate() {
            let param = format!("input[{index}]");
            let object = match InputItem::from_json(&param, item)? {
                InputItem::Message(message) => message.into_record(&param, images)?,
                InputItem::Tool(item) => item.into_record(&param, images)?,
            };
            messages.push(object.finish());
        }
        let record = RecordObject::default().json("messages", Json::Array(messages));
        Ok(record.finish())
    }
}

impl InputItem {
    /// Chooses the variant by the item's `type`, which a message may leave out. Serde would try
    /// both variants, and then not say which field is wrong.
    fn from_json(param: &str, item: Json) -> Result<Self, ApiError> {
        match item.get("type").and_then(Json::as_str) {
            None | Some("message") => deserialize_param(param, item).map(Self::Message),
            Some(_) => deserialize_param(param, item).map(Self::Tool),
        }
    }
}

impl InputMessage {
    fn into_record(self, param: &str, images: &mut ImageList) -> Result<RecordObject, ApiError> {
        let content = match self.content {
            Content::Text(text) => {
                let part = RecordObject::of_type(self.role.text_type()).text("text", text);
                Json::Array(vec![part.finish()])
            }
            parts => parts.into_record(&format!("{param}.content"), images)?,
        };
        Ok(RecordObject::default()
            .text("role", self.role.name().to_owned())
            .json("content", content)
            .optional_text("phase", self.phase))
    }
}

impl MessageRole {
    fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::System => "system",
            Self::Developer => "developer",
        }
    }

    /// The type of the part that this role's plain string stands for.
    fn text_type(self) -> &'static str {
        match self {
            Self::Assistant => "output_text",
            Self::User | Self::System | Self::Developer => "input_text",
        }
    }
}

impl ToolItem {
    fn into_record(self, param: &str, images: &mut ImageList) -> Result<RecordObject, ApiError> {
        let object = RecordObject::of_type(self.type_name());
        Ok(match self {
            Self::FunctionCall {
                call_id,
                namespace,
                name,
                arguments,
                status,
                ..
            } => object
                .text("call_id", call_id)
                .optional_text("namespace", namespace)
                .text("name", name)
                .text("arguments", arguments)
                .optional_text("status", status),
            Self::CustomToolCall {
                call_id,
                namespace,
                name,
                input,
                status,
                ..
            } => object
                .text("call_id", call_id)
                .optional_text("namespace", namespace)
                .text("name", name)
                .text("input", input)
                .optional_text("status", status),
            Self::FunctionCallOutput {
                call_id,
                output,
                status,
                ..
            }
            | Self::CustomToolCallOutput {
                call_id,
                output,
                status,
                ..
            } => object
                .text("call_id", call_id)
                .json(
                    "output",
                    output.into_record(&format!("{param}.output"), images)?,
                )
                .optional_text("status", status),
        })
    }

    fn type_name(&self) -> &'static str {
        match self {
            Self::FunctionCall { .. } => "function_call",
            Self::FunctionCallOutput { .. } => "function_call_output",
            Self::CustomToolCall { .. } => "custom_tool_call",
            Self::CustomToolCallOutput { .. } => "custom_tool_call_output",
        }
    }
}
