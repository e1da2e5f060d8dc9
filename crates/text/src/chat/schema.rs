//! What a tool's schema says of one parameter. In tags a string has no quotes, so only that tells
//! `12` from `"12"`.

use serde_json::Value;

/// Bounds the work that a cycle of references can cause.
const MOST_VISITS: usize = 256;

/// The schemas that a value may match, after references and unions.
pub(super) fn alternatives<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a Value> {
    let (mut open, mut found) = (vec![schema], Vec::new());
    for _ in 0..MOST_VISITS {
        let Some(schema) = open.pop() else { break };
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let lone = schema["allOf"].as_array().filter(|all| all.len() == 1);
        let union = schema["anyOf"].as_array().or(schema["oneOf"].as_array()).or(lone);
        match (target, union) {
            (Some(target), _) => open.push(target),
            (None, Some(union)) => open.extend(union.iter().rev()),
            (None, None) => found.push(schema),
        }
    }
    found.extend(open);
    found
}

/// The object schema that holds a tool's properties.
pub(super) fn object(root: &Value) -> &Value {
    if let [only] = alternatives(root, root)[..] { only } else { root }
}

/// The values that a schema lists, if it does.
pub(super) fn literals(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// The JSON types that a schema allows. None means any.
pub(super) fn types(schema: &Value) -> Vec<&str> {
    match (literals(schema), &schema["type"]) {
        (Some(values), _) => values.iter().map(type_of).collect(),
        (None, Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
        (None, name) => Vec::from_iter(name.as_str()),
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The types of one of a tool's parameters.
#[derive(Clone, Default)]
pub(super) struct Types(Vec<String>);

impl Types {
    pub(super) fn of(root: &Value, key: &str) -> Types {
        let all = alternatives(root, &object(root)["properties"][key]);
        Types(
            all.into_iter().flat_map(types).map(|name| name.replace("integer", "number")).collect(),
        )
    }

    pub(super) fn is_string(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|name| name == "string")
    }

    /// The JSON for a value's text. What fits no other type is a string.
    pub(super) fn json(&self, text: &str) -> String {
        // Qwen's template prints scalars as Python does.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let allows = |name: &str| self.0.iter().any(|own| own == name);
        match serde_json::from_str(json) {
            Ok(value)
                if !allows("string")
                    || !matches!(value, Value::String(_)) && allows(type_of(&value)) =>
            {
                json.to_owned()
            }
            _ => Value::from(text).to_string(),
        }
    }
}
