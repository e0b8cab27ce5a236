//! Flattens and compares JSON without rounding numbers.

use serde_json::value::RawValue;
use std::collections::BTreeMap;

const MAX_DEPTH: usize = 64;

/// Maps the path of each leaf value in `json` to its source text.
pub fn flatten_json(json: &RawValue) -> BTreeMap<Vec<String>, &str> {
    let (mut fields, mut stack) = (BTreeMap::new(), vec![(Vec::new(), json)]);
    while let Some((path, value)) = stack.pop() {
        let text = value.get();
        let children: Vec<(String, &RawValue)> = match text.bytes().next() {
            _ if path.len() >= MAX_DEPTH => Vec::new(),
            Some(b'{') => serde_json::from_str::<BTreeMap<String, _>>(text)
                .into_iter()
                .flatten()
                .map(|(name, child)| (format!(".{name}"), child))
                .collect(),
            Some(b'[') => serde_json::from_str::<Vec<_>>(text)
                .into_iter()
                .flatten()
                .enumerate()
                .map(|(index, child)| (format!("[{index}]"), child))
                .collect(),
            _ => Vec::new(),
        };
        if children.is_empty() {
            fields.insert(path.clone(), text);
        }
        stack.extend(children.into_iter().map(|(segment, child)| ([path.as_slice(), &[segment]].concat(), child)));
    }
    fields
}

/// Whether `left` and `right` are equal apart from whitespace, string escapes and the order of object keys.
pub fn is_json_equal(left: &RawValue, right: &RawValue) -> bool {
    let parse_string = |json: &str| serde_json::from_str::<String>(json).ok();
    let is_same_value = |left_value: &str, right_value: &str| {
        left_value == right_value
            || parse_string(left_value).is_some() && parse_string(left_value) == parse_string(right_value)
    };
    left.get() == right.get() || {
        let (left_fields, right_fields) = (flatten_json(left), flatten_json(right));
        left_fields.keys().eq(right_fields.keys())
            && left_fields
                .values()
                .zip(right_fields.values())
                .all(|(left_value, right_value)| is_same_value(left_value, right_value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_text_equal(left: &str, right: &str) -> bool {
        is_json_equal(serde_json::from_str(left).unwrap(), serde_json::from_str(right).unwrap())
    }

    #[test]
    fn ignores_formatting_and_compares_numbers_exactly() {
        assert!(is_text_equal(r#"{"a": [1, "é"], "b": {}}"#, r#"{"b":{},"a":[1,"\u00e9"]}"#));
        assert!(!is_text_equal(r#"{"a":123456789012345678901234567890}"#, r#"{"a":123456789012345678901234567891}"#));
        assert!(!is_text_equal(r#"{"a.b":1}"#, r#"{"a":{"b":1}}"#) && !is_text_equal("[1,2]", "[2,1]"));
    }
}
