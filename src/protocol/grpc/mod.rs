//! The gRPC schema of federated mode, and how its values map to ours.

pub(crate) mod exchange;
pub(crate) mod framing;
pub(crate) mod status;

use std::fmt;

use crate::reduce::{ElementType, Op};
use federated::{DataType, ReduceOperation};

pub(crate) mod federated {
    tonic::include_proto!("xgboost.collective.federated");
}

pub(crate) mod membership {
    tonic::include_proto!("allhands.membership.v1");
}

/// The longest message that protocol buffers allow.
pub(crate) const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;
/// Leaves room in a message for the fields beside the payload.
pub(crate) const MAX_PAYLOAD_BYTES: usize = MAX_MESSAGE_BYTES - 256;

const DATA_TYPES: [(DataType, ElementType); 11] = [
    (DataType::Half, ElementType::F16),
    (DataType::Float, ElementType::F32),
    (DataType::Double, ElementType::F64),
    (DataType::Int8, ElementType::I8),
    (DataType::Int16, ElementType::I16),
    (DataType::Int32, ElementType::I32),
    (DataType::Int64, ElementType::I64),
    (DataType::Uint8, ElementType::U8),
    (DataType::Uint16, ElementType::U16),
    (DataType::Uint32, ElementType::U32),
    (DataType::Uint64, ElementType::U64),
];

const OPERATIONS: [(ReduceOperation, Op); 6] = [
    (ReduceOperation::Max, Op::Max),
    (ReduceOperation::Min, Op::Min),
    (ReduceOperation::Sum, Op::Sum),
    (ReduceOperation::BitwiseAnd, Op::BitAnd),
    (ReduceOperation::BitwiseOr, Op::BitOr),
    (ReduceOperation::BitwiseXor, Op::BitXor),
];

fn to_wire<W: Copy, T: PartialEq>(table: &[(W, T)], ours: T) -> Option<W> {
    table.iter().find(|(_, entry)| *entry == ours).map(|(wire, _)| *wire)
}

fn from_wire<W: Copy + Into<i32>, T: Copy>(table: &[(W, T)], number: i32) -> Option<T> {
    table.iter().find(|(wire, _)| (*wire).into() == number).map(|(_, ours)| *ours)
}

/// The name of XGBoost's service. Our hub adds [`Method::Exchange`] to its four methods.
pub(crate) const SERVICE: &str = federated::federated_server::SERVICE_NAME;

/// Stands for the request of any method. The requests differ only in fields 4 and 5: the gathers and
/// an exchange have neither field, and a broadcast has its root in field 4, in place of the data type.
pub(crate) type AnyRequest = federated::AllreduceRequest;
/// Stands for the reply of any method. All replies have the same single field.
pub(crate) type AnyReply = federated::AllreduceReply;

/// A method that carries payload, with its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
pub(crate) enum Method {
    Allgather,
    AllgatherV,
    Allreduce(Reduction),
    Broadcast {
        root: i32,
    },
    /// Passes on parts that the hub need not understand. [`exchange`] has their layout.
    Exchange,
}

impl Method {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn of(
        name: &str,
        &AnyRequest { data_type, reduce_operation, .. }: &AnyRequest,
    ) -> Option<Self> {
        let reduction = Self::Allreduce(Reduction { data_type, operation: reduce_operation });
        let broadcast = Self::Broadcast { root: data_type };
        let all = [Self::Allgather, Self::AllgatherV, reduction, broadcast, Self::Exchange];
        all.into_iter().find(|method| method.name() == name)
    }

    /// The values of fields 4 and 5 in this method's request.
    pub fn arguments(self) -> (i32, i32) {
        match self {
            Self::Allreduce(Reduction { data_type, operation }) => (data_type, operation),
            Self::Broadcast { root } => (root, 0),
            Self::Allgather | Self::AllgatherV | Self::Exchange => (0, 0),
        }
    }
}

/// The type and operator of an `Allreduce`, as the numbers in its request. They may not be valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reduction {
    pub data_type: i32,
    pub operation: i32,
}

impl Reduction {
    /// `None` for `bf16` and `Product`, which the schema lacks. An average travels as a sum.
    pub fn new(element: ElementType, op: Op) -> Option<Self> {
        let op = if op == Op::Average { Op::Sum } else { op };
        Some(Self {
            data_type: to_wire(&DATA_TYPES, element)?.into(),
            operation: to_wire(&OPERATIONS, op)?.into(),
        })
    }

    pub fn element(self) -> Option<ElementType> {
        from_wire(&DATA_TYPES, self.data_type)
    }

    pub fn op(self) -> Option<Op> {
        from_wire(&OPERATIONS, self.operation)
    }
}

/// As in `SUM of FLOAT`.
impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ReduceOperation::try_from(self.operation) {
            Ok(operation) => write!(f, "{} of ", operation.as_str_name())?,
            Err(_) => write!(f, "unknown operation {} of ", self.operation)?,
        }
        match DataType::try_from(self.data_type) {
            Ok(data_type) => f.write_str(data_type.as_str_name()),
            Err(_) => write!(f, "unknown type {}", self.data_type),
        }
    }
}
