//! One byte string for each value, to hash requests by.
//!
//! JSON will not do: it writes NaN, infinity, `None` and `Some(None)` all as `null`, which would
//! give one request the answer to another, and it refuses maps whose keys are not strings.
//! Here maps and structs are sorted, and a struct's `None` fields are left out, so that adding an
//! optional field keeps old hashes.

use serde::ser::{self, Serialize};
use serde_json::Error;
use std::ops::Range;

const MAX_NESTING: u32 = 128;
const NONE: u8 = b'0';

type Done = Result<(), Error>;

pub(crate) fn encode(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) -> Done {
    value.serialize(Encoder { out, depth: 0 })
}

struct Encoder<'a> {
    out: &'a mut Vec<u8>,
    depth: u32,
}

impl<'a> Encoder<'a> {
    fn put(&mut self, tag: u8, bytes: &[u8]) -> Done {
        self.out.push(tag);
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn sized(&mut self, tag: u8, bytes: &[u8]) -> Done {
        self.put(tag, &(bytes.len() as u64).to_le_bytes())?;
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn nest(mut self, tag: u8) -> Result<Self, Error> {
        if self.depth == MAX_NESTING {
            return Err(ser::Error::custom(format_args!("nested over {MAX_NESTING} levels deep")));
        }
        self.put(tag, &[])?;
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn variant(mut self, name: &str) -> Result<Self, Error> {
        self.sized(b'v', name.as_bytes())?;
        Ok(self)
    }

    fn map(self) -> Result<Map<'a>, Error> {
        Ok(Map { encoder: self.nest(b'{')?, pairs: Vec::with_capacity(8), start: 0 })
    }
}

macro_rules! widen {
    ($to:ident: $($method:ident($ty:ty))*) => {
        $(fn $method(self, value: $ty) -> Done { self.$to(value.into()) })*
    };
}

impl<'a> ser::Serializer for Encoder<'a> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Map<'a>;
    type SerializeStruct = Map<'a>;
    type SerializeStructVariant = Map<'a>;

    widen!(serialize_u128: serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64));
    widen!(serialize_i128: serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64));
    widen!(serialize_f64: serialize_f32(f32));

    fn serialize_u128(mut self, value: u128) -> Done {
        let length = 16 - value.leading_zeros() as usize / 8;
        self.put(0x80 + length as u8, &value.to_le_bytes()[..length])
    }

    fn serialize_i128(mut self, value: i128) -> Done {
        if value < 0 {
            self.put(b'-', &[])?;
        }
        self.serialize_u128(value.unsigned_abs())
    }

    fn serialize_f64(mut self, value: f64) -> Done {
        // The bits of a NaN differ from one processor to another.
        if value.is_nan() { self.put(b'N', &[]) } else { self.put(b'd', &value.to_le_bytes()) }
    }

    fn serialize_bool(mut self, value: bool) -> Done {
        self.put(if value { b't' } else { b'f' }, &[])
    }

    fn serialize_char(self, value: char) -> Done {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(mut self, value: &str) -> Done {
        self.sized(b's', value.as_bytes())
    }

    fn serialize_bytes(mut self, value: &[u8]) -> Done {
        self.sized(b'b', value)
    }

    fn serialize_none(mut self) -> Done {
        self.put(NONE, &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        value.serialize(self.nest(b'1')?)
    }

    fn serialize_unit(mut self) -> Done {
        self.put(b'u', &[])
    }

    fn serialize_unit_struct(self, name: &'static str) -> Done {
        self.variant(name)?.serialize_unit()
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, name: &'static str) -> Done {
        self.serialize_unit_struct(name)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        name: &'static str,
        value: &T,
    ) -> Done {
        self.variant(name)?.serialize_some(value)
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Self, Error> {
        self.nest(b'[')
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, Error> {
        self.nest(b'[')
    }

    fn serialize_tuple_struct(self, _: &'static str, _: usize) -> Result<Self, Error> {
        self.nest(b'[')
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Self, Error> {
        self.variant(name)?.nest(b'[')
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Map<'a>, Error> {
        self.map()
    }

    fn serialize_struct(self, _: &'static str, _: usize) -> Result<Map<'a>, Error> {
        self.map()
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        name: &'static str,
        _: usize,
    ) -> Result<Map<'a>, Error> {
        self.variant(name)?.map()
    }
}

macro_rules! sequences {
    ($($name:ident::$method:ident)*) => {$(
        impl ser::$name for Encoder<'_> {
            type Ok = ();
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
                value.serialize(Encoder { out: self.out, depth: self.depth })
            }

            fn end(mut self) -> Done {
                self.put(b']', &[])
            }
        }
    )*};
}
sequences! {
    SerializeSeq::serialize_element SerializeTuple::serialize_element
    SerializeTupleStruct::serialize_field SerializeTupleVariant::serialize_field
}

/// It writes its pairs as they come, and sorts them at its end.
struct Map<'a> {
    encoder: Encoder<'a>,
    pairs: Vec<Range<usize>>,
    /// Where the latest pair begins.
    start: usize,
}

impl ser::SerializeMap for Map<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Done {
        self.start = self.encoder.out.len();
        self.encoder.put(b':', &[])?;
        ser::SerializeSeq::serialize_element(&mut self.encoder, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        ser::SerializeSeq::serialize_element(&mut self.encoder, value)?;
        self.pairs.push(self.start..self.encoder.out.len());
        Ok(())
    }

    fn end(mut self) -> Done {
        let out = &mut *self.encoder.out;
        if let [Range { start, .. }, _, ..] = self.pairs[..] {
            let written = out.split_off(start);
            let bytes = |pair: &Range<usize>| &written[pair.start - start..pair.end - start];
            self.pairs.sort_unstable_by_key(bytes);
            self.pairs.iter().for_each(|pair| out.extend_from_slice(bytes(pair)));
        }
        self.encoder.put(b'}', &[])
    }
}

macro_rules! structs {
    ($($name:ident)*) => {$(
        impl ser::$name for Map<'_> {
            type Ok = ();
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, key: &'static str, value: &T) -> Done {
                ser::SerializeMap::serialize_key(self, key)?;
                let value_start = self.encoder.out.len();
                ser::SerializeMap::serialize_value(self, value)?;
                if self.encoder.out[value_start..] == [NONE] {
                    self.pairs.pop();
                    self.encoder.out.truncate(self.start);
                }
                Ok(())
            }

            fn end(self) -> Done {
                ser::SerializeMap::end(self)
            }
        }
    )*};
}
structs!(SerializeStruct SerializeStructVariant);

#[cfg(test)]
mod tests {
    use crate::types::Hash;
    use serde::Serialize;
    use std::collections::{BTreeMap, HashMap, HashSet};

    fn hash(value: impl Serialize) -> Hash {
        Hash::of(&value).unwrap()
    }

    #[test]
    fn values_that_json_confuses_stay_apart() {
        let hashes = [
            hash(f64::NAN),
            hash(f64::INFINITY),
            hash(f64::NEG_INFINITY),
            hash(()),
            hash(None::<()>),
            hash(Some(None::<()>)),
            hash(Some(())),
            hash(0),
            hash(0.0),
            hash(-1),
            hash(1),
            hash(u128::MAX),
            hash(["ab", "c"]),
            hash(["a", "bc"]),
            hash((vec![1], vec![2, 3])),
            hash((vec![1, 2], vec![3])),
            hash(Ok::<u8, u8>(1)),
            hash(Err::<u8, u8>(1)),
        ];
        assert_eq!(hashes.iter().collect::<HashSet<_>>().len(), hashes.len());
    }

    #[test]
    fn order_and_absent_fields_do_not_count() {
        #[derive(Serialize)]
        struct Old {
            a: u8,
            b: u8,
        }
        #[derive(Serialize)]
        struct New {
            b: u64,
            c: Option<u8>,
            a: i8,
        }
        assert_eq!(hash(Old { a: 1, b: 2 }), hash(New { b: 2, c: None, a: 1 }));
        assert_ne!(hash(Old { a: 1, b: 2 }), hash(New { b: 2, c: Some(0), a: 1 }));

        let pairs = || (0..50).map(|n| ((n, n), n));
        assert_eq!(hash(pairs().collect::<HashMap<_, _>>()), hash(BTreeMap::from_iter(pairs())));
    }

    #[test]
    fn deep_nesting_is_refused() {
        let deep = (0..200).fold(serde_json::json!(1), |inner, _| serde_json::json!([inner]));
        assert!(Hash::of(&deep).unwrap_err().message().contains("nested over 128"));
    }
}
