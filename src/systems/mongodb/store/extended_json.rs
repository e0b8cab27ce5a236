//! Converts between raw BSON and canonical Extended JSON in one pass.
//!
//! The `bson` crate converts through a `Document` and a `Value`, which allocate for every field, so this module
//! uses that conversion only for rare types.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use bson::{
    Bson, RawBsonRef, RawDocument, RawDocumentBuf, doc,
    oid::ObjectId,
    spec::{BinarySubtype, ElementType},
};
use serde::{
    Deserialize,
    de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use std::{borrow::Cow, fmt, io::Write, str::FromStr};

/// Appends `document` to `json`, without the top-level fields in `omitted_fields`.
pub fn write_document(json: &mut Vec<u8>, document: &RawDocument, omitted_fields: &[&str]) -> Result<()> {
    json.push(b'{');
    let start_offset = json.len();
    for field in document {
        let (name, value) = field?;
        if omitted_fields.contains(&name.as_str()) {
            continue;
        }
        json.extend((json.len() > start_offset).then_some(b','));
        serde_json::to_writer(&mut *json, name.as_str())?;
        json.push(b':');
        write_value(json, value)?;
    }
    json.push(b'}');
    Ok(())
}

fn write_value(json: &mut Vec<u8>, value: RawBsonRef) -> Result<()> {
    match value {
        RawBsonRef::Document(document) => write_document(json, document, &[])?,
        RawBsonRef::Array(items) => {
            json.push(b'[');
            for (index, item) in items.into_iter().enumerate() {
                json.extend((index > 0).then_some(b','));
                write_value(json, item?)?;
            }
            json.push(b']');
        }
        RawBsonRef::String(text) => serde_json::to_writer(json, text)?,
        RawBsonRef::Int32(number) => write!(json, r#"{{"$numberInt":"{number}"}}"#)?,
        RawBsonRef::Int64(number) => write!(json, r#"{{"$numberLong":"{number}"}}"#)?,
        RawBsonRef::Double(number) if number.is_finite() => {
            let suffix = if number.fract() == 0.0 { ".0" } else { "" };
            write!(json, r#"{{"$numberDouble":"{number}{suffix}"}}"#)?;
        }
        RawBsonRef::ObjectId(id) => write!(json, r#"{{"$oid":"{id}"}}"#)?,
        RawBsonRef::DateTime(time) => write!(json, r#"{{"$date":{{"$numberLong":"{}"}}}}"#, time.timestamp_millis())?,
        RawBsonRef::Timestamp(ts) => write!(json, r#"{{"$timestamp":{{"t":{},"i":{}}}}}"#, ts.time, ts.increment)?,
        RawBsonRef::Binary(binary) => write!(
            json,
            r#"{{"$binary":{{"base64":"{}","subType":"{:02x}"}}}}"#,
            BASE64_STANDARD.encode(binary.bytes),
            u8::from(binary.subtype)
        )?,
        other_value => serde_json::to_writer(json, &Bson::try_from(other_value)?.into_canonical_extjson())?,
    }
    Ok(())
}

pub fn parse_document(json: &str) -> Result<RawDocumentBuf> {
    let (mut bytes, mut deserializer) = (Vec::with_capacity(json.len()), serde_json::Deserializer::from_str(json));
    deserializer.deserialize_map(BsonEncoder { bytes: &mut bytes, is_root: true })?;
    deserializer.end()?;
    Ok(RawDocumentBuf::from_bytes(bytes)?)
}

/// A string that is borrowed from the input unless it has an escape.
#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

fn parse_next_value<'de, T: FromStr<Err: fmt::Display>, A: MapAccess<'de>>(map: &mut A) -> Result<T, A::Error> {
    map.next_value::<JsonString>()?.0.parse().map_err(A::Error::custom)
}

#[derive(Deserialize)]
struct ExtendedJsonDate<'a> {
    #[serde(borrow, rename = "$numberLong")]
    milliseconds: JsonString<'a>,
}

#[derive(Deserialize)]
struct ExtendedJsonBinary<'a> {
    #[serde(borrow)]
    base64: JsonString<'a>,
    #[serde(borrow, rename = "subType")]
    subtype: JsonString<'a>,
}

/// Appends one JSON value to `bytes` as BSON, and returns its element type.
struct BsonEncoder<'a> {
    bytes: &'a mut Vec<u8>,
    /// The root is a document even if its first field name starts with `$`.
    is_root: bool,
}

fn encode_length<E: Error>(length: usize) -> Result<[u8; 4], E> {
    i32::try_from(length).map(i32::to_le_bytes).map_err(E::custom)
}

impl BsonEncoder<'_> {
    fn append_bytes<E>(self, element_type: ElementType, bytes: &[u8]) -> Result<u8, E> {
        self.bytes.extend_from_slice(bytes);
        Ok(element_type as u8)
    }

    fn append_json<E: Error>(self, value: Value) -> Result<u8, E> {
        let wrapper = doc! { "": Bson::try_from(value).map_err(E::custom)? }.to_vec().map_err(E::custom)?;
        let [_, _, _, _, element_type, _, value @ .., _] = wrapper.as_slice() else {
            return Err(E::custom("a BSON document with one field is shorter than 7 bytes"));
        };
        self.bytes.extend_from_slice(value);
        Ok(*element_type)
    }

    /// Appends `length` zero bytes to be overwritten later, and returns their offset.
    fn reserve_bytes(&mut self, length: usize) -> usize {
        let offset = self.bytes.len();
        self.bytes.resize(offset + length, 0);
        offset
    }

    fn end_container<E: Error>(self, start_offset: usize, element_type: ElementType) -> Result<u8, E> {
        self.bytes.push(0);
        let length = encode_length::<E>(self.bytes.len() - start_offset)?;
        self.bytes[start_offset..start_offset + 4].copy_from_slice(&length);
        Ok(element_type as u8)
    }

    /// Encodes an object whose first field, `name`, starts with `$`. The deserializer rejects unread fields.
    fn append_wrapper<'de, A: MapAccess<'de>>(self, name: &str, mut map: A) -> Result<u8, A::Error> {
        match name {
            "$numberInt" => self.append_bytes(ElementType::Int32, &i32::to_le_bytes(parse_next_value(&mut map)?)),
            "$numberLong" => self.append_bytes(ElementType::Int64, &i64::to_le_bytes(parse_next_value(&mut map)?)),
            "$numberDouble" => self.append_bytes(ElementType::Double, &f64::to_le_bytes(parse_next_value(&mut map)?)),
            "$oid" => self.append_bytes(ElementType::ObjectId, &parse_next_value::<ObjectId, A>(&mut map)?.bytes()),
            "$date" => {
                let milliseconds: i64 =
                    map.next_value::<ExtendedJsonDate>()?.milliseconds.0.parse().map_err(A::Error::custom)?;
                self.append_bytes(ElementType::DateTime, &milliseconds.to_le_bytes())
            }
            "$binary" => {
                let body: ExtendedJsonBinary = map.next_value()?;
                let subtype = u8::from_str_radix(&body.subtype.0, 16).map_err(A::Error::custom)?;
                let binary_bytes = BASE64_STANDARD.decode(&*body.base64.0).map_err(A::Error::custom)?;
                let has_inner_length = BinarySubtype::from(subtype) == BinarySubtype::BinaryOld;
                self.bytes.extend(encode_length::<A::Error>(binary_bytes.len() + 4 * usize::from(has_inner_length))?);
                self.bytes.push(subtype);
                if has_inner_length {
                    self.bytes.extend(encode_length::<A::Error>(binary_bytes.len())?);
                }
                self.append_bytes(ElementType::Binary, &binary_bytes)
            }
            _ => {
                let mut fields = Map::from_iter([(name.to_owned(), map.next_value()?)]);
                while let Some((name, value)) = map.next_entry()? {
                    fields.insert(name, value);
                }
                self.append_json(fields.into())
            }
        }
    }
}

impl<'de> DeserializeSeed<'de> for BsonEncoder<'_> {
    type Value = u8;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<u8, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for BsonEncoder<'_> {
    type Value = u8;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("canonical Extended JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<u8, E> {
        self.append_bytes(ElementType::Null, &[])
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<u8, E> {
        self.append_bytes(ElementType::Boolean, &[value.into()])
    }

    /// Older salvage files have subnormal doubles as plain numbers.
    fn visit_f64<E: Error>(self, value: f64) -> Result<u8, E> {
        self.append_bytes(ElementType::Double, &value.to_le_bytes())
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<u8, E> {
        self.bytes.extend(encode_length::<E>(text.len() + 1)?);
        self.bytes.extend_from_slice(text.as_bytes());
        self.append_bytes(ElementType::String, &[0])
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<u8, A::Error> {
        let start_offset = self.reserve_bytes(4);
        for index in 0_u64.. {
            let type_offset = self.reserve_bytes(1);
            write!(self.bytes, "{index}\0").map_err(A::Error::custom)?;
            let Some(element_type) = items.next_element_seed(BsonEncoder { bytes: self.bytes, is_root: false })? else {
                self.bytes.truncate(type_offset);
                break;
            };
            self.bytes[type_offset] = element_type;
        }
        self.end_container(start_offset, ElementType::Array)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<u8, A::Error> {
        let mut next_name = map.next_key::<JsonString>()?;
        if let Some(JsonString(name)) = next_name.as_ref().filter(|name| !self.is_root && name.0.starts_with('$')) {
            return self.append_wrapper(name, map);
        }
        let start_offset = self.reserve_bytes(4);
        while let Some(JsonString(name)) = next_name {
            if name.contains('\0') {
                return Err(A::Error::custom(format!("the field name {name:?} contains a NUL character")));
            }
            let type_offset = self.reserve_bytes(1);
            self.bytes.extend_from_slice(name.as_bytes());
            self.bytes.push(0);
            self.bytes[type_offset] = map.next_value_seed(BsonEncoder { bytes: self.bytes, is_root: false })?;
            next_name = map.next_key()?;
        }
        self.end_container(start_offset, ElementType::EmbeddedDocument)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use bson::{Binary, DateTime, JavaScriptCodeWithScope, Regex, Timestamp};

    #[test]
    fn converts_every_type_like_the_bson_crate() {
        let create_binary = |subtype| Binary { subtype, bytes: vec![0xfe; 16] };
        let document = doc! {
            "$first": "quote \" newline \n nul \0 é", "escaped \"name\"": [1, [], {}, [true, Bson::Null], 4, 5, 6, 7, 8, 9, 10],
            "long": i64::MIN, "doubles": [2.0, -0.0, 0.1, 1e300, f64::INFINITY, f64::NEG_INFINITY, f64::NAN],
            "id": ObjectId::from_bytes([7; 12]), "date": DateTime::from_millis(-5), "ts": Timestamp { time: 1, increment: 2 },
            "uuid": create_binary(BinarySubtype::Uuid), "old": create_binary(BinarySubtype::BinaryOld),
            "decimal": "1.10".parse::<bson::Decimal128>().unwrap(), "reference": { "$ref": "orders", "$id": 1 },
            "regex": Regex { pattern: "^a".try_into().unwrap(), options: "i".try_into().unwrap() },
            "code": JavaScriptCodeWithScope { code: "x".into(), scope: doc! { "x": 1 } },
            "rare": [Bson::MinKey, Bson::MaxKey, Bson::Undefined, Bson::Symbol("s".into())],
        };
        let (raw_document, mut json) = (RawDocumentBuf::try_from(&document).unwrap(), Vec::new());
        write_document(&mut json, &raw_document, &[]).unwrap();
        let json = String::from_utf8(json).unwrap();
        assert_eq!(json, Bson::from(document).into_canonical_extjson().to_string());
        assert_eq!(parse_document(&json).unwrap().as_bytes(), raw_document.as_bytes());
    }

    #[test]
    fn rejects_malformed_json() {
        for json in
            [r#"{"a\u0000":null}"#, r#"{"a":{"$numberInt":"x"}}"#, r#"{"a":{"$numberInt":"1","b":null}}"#, "[]", "{}{}"]
        {
            assert!(parse_document(json).is_err(), "{json}");
        }
    }
}
