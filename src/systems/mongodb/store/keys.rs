//! The key of a document: its `_id`, encoded so that values which the `_id` index equates have equal bytes.

use crate::salvage::RecordKey;
use anyhow::{Context, Result};
use bson::{Bson, Decimal128, Document, RawBsonRef, RawDocument, RawDocumentBuf, raw::cstr};

/// Returns a BSON document that contains only the canonical `_id`.
pub fn encode_key(document: &RawDocument) -> Result<RecordKey> {
    let (id, mut key) = (document.get("_id")?.context("a document has no _id")?, RawDocumentBuf::new());
    match id {
        RawBsonRef::Int64(number) => match i32::try_from(number) {
            Ok(number) => key.append(cstr!("_id"), number),
            Err(_) => key.append(cstr!("_id"), id),
        },
        RawBsonRef::Double(_) | RawBsonRef::Decimal128(_) | RawBsonRef::Symbol(_) | RawBsonRef::Document(_) => {
            return Ok(bson::doc! { "_id": canonicalize_value(id.try_into()?) }.to_vec()?);
        }
        _ => key.append(cstr!("_id"), id),
    }
    Ok(key.into_bytes())
}

pub fn decode_key(key: &[u8]) -> Result<RawBsonRef<'_>> {
    RawDocument::from_bytes(key)?.get("_id")?.context("a key has no _id")
}

/// Whether a collation can make `key` equal to a key with other bytes.
pub fn is_collatable_key(key: &[u8]) -> bool {
    matches!(decode_key(key), Ok(RawBsonRef::String(_) | RawBsonRef::Document(_)))
}

/// Converts each number to the first of int, long, double and decimal that represents it exactly.
pub fn canonicalize_value(value: Bson) -> Bson {
    const I64_LIMIT: f64 = -(i64::MIN as f64);
    match value {
        Bson::Int64(number) => i32::try_from(number).map_or(value, Bson::Int32),
        Bson::Double(number) if number.is_nan() => Bson::Double(f64::NAN),
        Bson::Double(number) if number.fract() == 0.0 && (-I64_LIMIT..I64_LIMIT).contains(&number) => {
            canonicalize_value(Bson::Int64(number as i64))
        }
        Bson::Decimal128(number) => canonicalize_decimal(number).unwrap_or(value),
        Bson::Symbol(text) => Bson::String(text),
        Bson::Array(items) => items.into_iter().map(canonicalize_value).collect(),
        Bson::Document(fields) => {
            fields.into_iter().map(|(name, value)| (name, canonicalize_value(value))).collect::<Document>().into()
        }
        other => other,
    }
}

fn canonicalize_decimal(number: Decimal128) -> Option<Bson> {
    let text = number.to_string();
    let nearest_double: f64 = text.parse().ok()?;
    let Some((coefficient, exponent)) = parse_decimal(&text) else {
        // NaN or an infinity.
        return Some(canonicalize_value(nearest_double.into()));
    };
    let integer =
        u32::try_from(exponent).ok().and_then(|exponent| 10_i128.checked_pow(exponent)?.checked_mul(coefficient));
    if let Some(integer) = integer.and_then(|integer| i64::try_from(integer).ok()) {
        return Some(canonicalize_value(integer.into()));
    }
    // A double has at most 767 significant digits.
    if parse_decimal(&format!("{nearest_double:.767E}")) == Some((coefficient, exponent)) {
        return Some(nearest_double.into());
    }
    format!("{coefficient}E{exponent}").parse().ok().map(Bson::Decimal128)
}

/// Returns the coefficient without trailing zeros, and the power of ten.
fn parse_decimal(text: &str) -> Option<(i128, i64)> {
    let (mantissa, exponent) = text.split_once('E').unwrap_or((text, "0"));
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = format!("{integer}{fraction}");
    let significant_digits = digits.trim_end_matches('0');
    if ["", "-"].contains(&significant_digits) {
        return Some((0, 0));
    }
    let exponent_shift = (digits.len() - significant_digits.len()) as i64 - fraction.len() as i64;
    Some((significant_digits.parse().ok()?, exponent.parse::<i64>().ok()? + exponent_shift))
}

#[cfg(test)]
mod tests {
    use super::*;
    use bson::{bson, doc};
    use itertools::Itertools;

    #[test]
    fn encodes_equal_keys_exactly_for_equal_ids() {
        let parse_decimal128 = |text: &str| Bson::Decimal128(text.parse().unwrap());
        let equivalence_classes = [
            vec![bson!(1), bson!(1_i64), bson!(1.0), parse_decimal128("1.00"), parse_decimal128("10E-1")],
            vec![bson!(0), bson!(-0.0), parse_decimal128("-0.00"), parse_decimal128("0E+20")],
            vec![bson!(-1200), parse_decimal128("-1.2E+3")],
            vec![bson!(0.5), parse_decimal128("0.50")],
            vec![bson!(0.1)],
            vec![parse_decimal128("0.1"), parse_decimal128("0.100")],
            vec![bson!(1_i64 << 53), bson!(9_007_199_254_740_992.0)],
            vec![bson!((1_i64 << 53) + 1), parse_decimal128("9007199254740993")],
            vec![bson!(i64::MAX)],
            vec![bson!(9_223_372_036_854_775_808.0), parse_decimal128("9223372036854775808")],
            vec![parse_decimal128("1E+400"), parse_decimal128("10E+399")],
            vec![bson!(f64::INFINITY), parse_decimal128("Infinity")],
            vec![bson!(f64::NAN), bson!(-f64::NAN), parse_decimal128("NaN")],
            vec![bson!("1"), Bson::Symbol("1".into())],
            vec![bson!({ "a": [1, { "b": 2.0 }] }), bson!({ "a": [1.0, { "b": 2_i64 }] })],
        ];
        let encode_id = |id: &Bson| encode_key(&RawDocumentBuf::try_from(&doc! { "_id": id }).unwrap()).unwrap();
        for equivalence_class in &equivalence_classes {
            assert!(equivalence_class.iter().map(encode_id).all_equal(), "{equivalence_class:?}");
        }
        assert!(equivalence_classes.iter().map(|equivalence_class| encode_id(&equivalence_class[0])).all_unique());
    }
}
