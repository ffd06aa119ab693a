"""The parts of Paddle's protobuf schema that an inference model uses."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Message -> fields, each as number:name:type; a star marks a repeated one.
_MESSAGES = {
    "Program": "1:blocks:Block* 4:version:Version",
    "Version": "1:version:int64",
    "Block": "1:index:int32 2:parent:int32 3:vars:Var* 4:ops:Op*",
    "Var": "1:name:string 2:type:VarType 3:persistable:bool",
    "VarType": "1:kind:int32 3:tensor:Dense 4:array:Dense",
    "Dense": "1:desc:TensorDesc",
    "TensorDesc": "1:dtype:int32 2:dims:int64*",
    "Op": "1:inputs:Slot* 2:outputs:Slot* 3:type:string 4:attributes:Attribute*",
    "Slot": "1:name:string 2:variables:string*",
    "Attribute": "1:name:string 2:kind:int32 3:i:int32 4:f:float 5:s:string 6:ints:int32* 7:floats:float* "
    "8:strings:string* 10:b:bool 11:bools:bool* 12:block:int32 13:l:int64 14:blocks:int32* 15:longs:int64* "
    "16:doubles:double* 17:var:string 18:vars:string* 19:d:double 20:scalar:Scalar 21:scalars:Scalar*",
    "Scalar": "1:kind:int32 2:b:bool 3:i:int64 4:r:double 5:c:Complex",
    "Complex": "1:real:double 2:imag:double",
}


def _build() -> dict[str, Any]:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", package="paddle")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, name, kind in (field.split(":") for field in fields.split()):
            label = Field.LABEL_REPEATED if kind.endswith("*") else Field.LABEL_OPTIONAL
            field = described.field.add(name=name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".paddle.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"paddle.{name}")) for name in _MESSAGES}


_classes = _build()
ProgramDesc, TensorDesc = _classes["Program"], _classes["TensorDesc"]
