//! What one event says of a collective. Each release of PyTorch says more, and in other places.

use serde_json::Value;

use crate::import::event::Scalar;
use crate::libraries::torch::spellings::{dtype_of_input, kind_of, may_be_uneven};
use crate::text::json::Fields;
use crate::timeline::CollectiveKind;

#[derive(Clone, Default)]
pub struct Description {
    pub kind: Option<CollectiveKind>,
    pub may_be_uneven: bool,
    pub dtype: Option<String>,
    pub elements_in: Option<u64>,
    pub elements_out: Option<u64>,
    pub splits_in: Option<Vec<u64>>,
    pub splits_out: Option<Vec<u64>>,
    pub group_name: Option<String>,
    pub group_description: Option<String>,
    /// In the job, of each member.
    pub group_ranks: Option<Vec<u32>>,
    pub group_size: Option<u32>,
    pub peer: Option<u32>,
    pub seq: Option<u64>,
}

impl Description {
    pub fn of_name(name: &str) -> Self {
        Self { kind: kind_of(name), may_be_uneven: may_be_uneven(name), ..Self::default() }
    }

    /// From the arguments of a kernel, or of `record_param_comms`.
    pub fn of_arguments(args: &Fields) -> Self {
        let text = |key| Some(args.scalar(key).text().into_owned()).filter(|text| !text.is_empty() && text != "null");
        let named = Self::of_name(&args.scalar("Collective name").text());
        if named.kind.is_none() {
            return named;
        }
        let peer = if named.kind == Some(CollectiveKind::Send) { "Dst Rank" } else { "Src Rank" };
        Self {
            dtype: text("dtype"),
            elements_in: args.scalar("In msg nelems").int(),
            elements_out: args.scalar("Out msg nelems").int(),
            splits_in: list(args.scalar("In split size")),
            splits_out: list(args.scalar("Out split size")),
            group_name: text("Process Group Name"),
            group_description: text("Process Group Description"),
            group_ranks: list(args.scalar("Process Group Ranks")),
            group_size: args.scalar("Group size").int(),
            peer: args.scalar(peer).int().filter(|_| named.kind.is_some_and(CollectiveKind::is_point_to_point)),
            seq: args.scalar("Seq").int(),
            ..named
        }
    }

    /// From a range such as `nccl:all_reduce`, whose inputs are the tensors that this rank gives.
    pub fn of_range(name: &str, args: &Fields) -> Self {
        let shapes = shapes(args);
        let elements_in = if shapes.is_empty() { None } else { elements(&Value::Array(shapes)) };
        let types: Vec<String> = list(args.scalar("Input type")).unwrap_or_default();
        let dtype = types.first().filter(|name| !name.is_empty()).map(|name| dtype_of_input(name).into());
        Self { elements_in, dtype, ..Self::of_name(name) }
    }

    /// From an operator such as `c10d::_allgather_base_`, whose first input is the tensor that this rank gets.
    pub fn of_operator(name: &str, args: &Fields) -> Self {
        let elements_out = shapes(args).first().filter(|_| name.ends_with("_base_")).and_then(elements);
        Self { elements_out, ..Self::default() }
    }

    /// Takes from the other what it does not know itself.
    pub fn or(self, other: Self) -> Self {
        Self {
            may_be_uneven: if self.kind.is_some() { self.may_be_uneven } else { other.may_be_uneven },
            kind: self.kind.or(other.kind),
            dtype: self.dtype.or(other.dtype),
            elements_in: self.elements_in.or(other.elements_in),
            elements_out: self.elements_out.or(other.elements_out),
            splits_in: self.splits_in.or(other.splits_in),
            splits_out: self.splits_out.or(other.splits_out),
            group_name: self.group_name.or(other.group_name),
            group_description: self.group_description.or(other.group_description),
            group_ranks: self.group_ranks.or(other.group_ranks),
            group_size: self.group_size.or(other.group_size),
            peer: self.peer.or(other.peer),
            seq: self.seq.or(other.seq),
        }
    }
}

/// Kineto writes some lists as text, and shortens long ones with `...`, which makes them unknown.
fn list<T: serde::de::DeserializeOwned>(value: Scalar) -> Option<Vec<T>> {
    serde_json::from_str(&value.text()).ok().filter(|list: &Vec<T>| !list.is_empty())
}

fn shapes(args: &Fields) -> Vec<Value> {
    list(args.scalar("Input Dims")).or_else(|| list(args.scalar("Input dims"))).unwrap_or_default()
}

/// Of a tensor's shape, or of a list of shapes.
fn elements(shape: &Value) -> Option<u64> {
    let parts = shape.as_array()?;
    if parts.first().is_some_and(Value::is_array) {
        parts.iter().try_fold(0u64, |sum, shape| sum.checked_add(elements(shape)?))
    } else {
        parts.iter().try_fold(1u64, |product, length| product.checked_mul(length.as_u64()?))
    }
}
