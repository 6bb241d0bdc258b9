from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("hello", "goodbye", "plan", "reply", "tensors", "released", "ended", "data")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    goodbye: Failure
    plan: Plan
    reply: Reply
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    released: _containers.RepeatedScalarFieldContainer[int]
    ended: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., goodbye: _Optional[_Union[Failure, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., released: _Optional[_Iterable[int]] = ..., ended: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "size", "spare_rows")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SPARE_ROWS_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    size: int
    spare_rows: int
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., size: _Optional[int] = ..., spare_rows: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "fedexec_version", "jax_version", "name", "is_anonymous", "platforms", "layout", "sites", "memory_limit")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    FEDEXEC_VERSION_FIELD_NUMBER: _ClassVar[int]
    JAX_VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_ANONYMOUS_FIELD_NUMBER: _ClassVar[int]
    PLATFORMS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    fedexec_version: str
    jax_version: str
    name: str
    is_anonymous: bool
    platforms: _containers.RepeatedScalarFieldContainer[str]
    layout: Layout
    sites: int
    memory_limit: int
    def __init__(self, protocol: _Optional[int] = ..., fedexec_version: _Optional[str] = ..., jax_version: _Optional[str] = ..., name: _Optional[str] = ..., is_anonymous: bool = ..., platforms: _Optional[_Iterable[str]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., sites: _Optional[int] = ..., memory_limit: _Optional[int] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("children",)
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    children: _containers.RepeatedCompositeFieldContainer[Layout]
    def __init__(self, children: _Optional[_Iterable[_Union[Layout, _Mapping]]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("request", "call", "steps", "aggregate", "read", "describe", "status", "partial", "save", "keep_only")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    KEEP_ONLY_FIELD_NUMBER: _ClassVar[int]
    request: int
    call: int
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    aggregate: Aggregate
    read: Read
    describe: int
    status: bool
    partial: int
    save: Save
    keep_only: Versions
    def __init__(self, request: _Optional[int] = ..., call: _Optional[int] = ..., steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., aggregate: _Optional[_Union[Aggregate, _Mapping]] = ..., read: _Optional[_Union[Read, _Mapping]] = ..., describe: _Optional[int] = ..., status: bool = ..., partial: _Optional[int] = ..., save: _Optional[_Union[Save, _Mapping]] = ..., keep_only: _Optional[_Union[Versions, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("id", "tensor", "rows", "function", "map", "dataset", "derive", "store")
    ID_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    DERIVE_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    id: int
    tensor: int
    rows: Rows
    function: Function
    map: Map
    dataset: Dataset
    derive: Derive
    store: Store
    def __init__(self, id: _Optional[int] = ..., tensor: _Optional[int] = ..., rows: _Optional[_Union[Rows, _Mapping]] = ..., function: _Optional[_Union[Function, _Mapping]] = ..., map: _Optional[_Union[Map, _Mapping]] = ..., dataset: _Optional[_Union[Dataset, _Mapping]] = ..., derive: _Optional[_Union[Derive, _Mapping]] = ..., store: _Optional[_Union[Store, _Mapping]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("tensor", "id")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    id: int
    def __init__(self, tensor: _Optional[int] = ..., id: _Optional[int] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("fields", "count", "is_population")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_POPULATION_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedScalarFieldContainer[int]
    count: int
    is_population: bool
    def __init__(self, fields: _Optional[_Iterable[int]] = ..., count: _Optional[int] = ..., is_population: bool = ...) -> None: ...

class Function(_message.Message):
    __slots__ = ("variants", "constants", "inputs", "outputs", "x64", "origin")
    class Variant(_message.Message):
        __slots__ = ("platform", "module", "digest")
        PLATFORM_FIELD_NUMBER: _ClassVar[int]
        MODULE_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        platform: str
        module: int
        digest: bytes
        def __init__(self, platform: _Optional[str] = ..., module: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...
    VARIANTS_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    X64_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    variants: _containers.RepeatedCompositeFieldContainer[Function.Variant]
    constants: _containers.RepeatedCompositeFieldContainer[Array]
    inputs: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[int]
    x64: bool
    origin: str
    def __init__(self, variants: _Optional[_Iterable[_Union[Function.Variant, _Mapping]]] = ..., constants: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., inputs: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[int]] = ..., x64: bool = ..., origin: _Optional[str] = ...) -> None: ...

class Cohort(_message.Message):
    __slots__ = ("count", "costs", "homes", "layout")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    HOMES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    count: int
    costs: Array
    homes: Array
    layout: Layout
    def __init__(self, count: _Optional[int] = ..., costs: _Optional[_Union[Array, _Mapping]] = ..., homes: _Optional[_Union[Array, _Mapping]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("shared", "stacked", "sequences", "held")
    class Sequences(_message.Message):
        __slots__ = ("rows", "offsets", "lengths")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        OFFSETS_FIELD_NUMBER: _ClassVar[int]
        LENGTHS_FIELD_NUMBER: _ClassVar[int]
        rows: int
        offsets: Array
        lengths: Array
        def __init__(self, rows: _Optional[int] = ..., offsets: _Optional[_Union[Array, _Mapping]] = ..., lengths: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    class Held(_message.Message):
        __slots__ = ("id", "atom", "positions", "others")
        ID_FIELD_NUMBER: _ClassVar[int]
        ATOM_FIELD_NUMBER: _ClassVar[int]
        POSITIONS_FIELD_NUMBER: _ClassVar[int]
        OTHERS_FIELD_NUMBER: _ClassVar[int]
        id: int
        atom: int
        positions: Array
        others: _containers.RepeatedCompositeFieldContainer[Array]
        def __init__(self, id: _Optional[int] = ..., atom: _Optional[int] = ..., positions: _Optional[_Union[Array, _Mapping]] = ..., others: _Optional[_Iterable[_Union[Array, _Mapping]]] = ...) -> None: ...
    SHARED_FIELD_NUMBER: _ClassVar[int]
    STACKED_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    shared: Array
    stacked: Array
    sequences: Input.Sequences
    held: Input.Held
    def __init__(self, shared: _Optional[_Union[Array, _Mapping]] = ..., stacked: _Optional[_Union[Array, _Mapping]] = ..., sequences: _Optional[_Union[Input.Sequences, _Mapping]] = ..., held: _Optional[_Union[Input.Held, _Mapping]] = ...) -> None: ...

class Map(_message.Message):
    __slots__ = ("function", "cohort", "inputs", "merge", "zero")
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    ZERO_FIELD_NUMBER: _ClassVar[int]
    function: int
    cohort: Cohort
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    merge: int
    zero: _containers.RepeatedCompositeFieldContainer[Array]
    def __init__(self, function: _Optional[int] = ..., cohort: _Optional[_Union[Cohort, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., merge: _Optional[int] = ..., zero: _Optional[_Iterable[_Union[Array, _Mapping]]] = ...) -> None: ...

class Aggregate(_message.Message):
    __slots__ = ("accumulate", "merge", "zero", "cohort", "inputs", "is_secure")
    ACCUMULATE_FIELD_NUMBER: _ClassVar[int]
    MERGE_FIELD_NUMBER: _ClassVar[int]
    ZERO_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    IS_SECURE_FIELD_NUMBER: _ClassVar[int]
    accumulate: int
    merge: int
    zero: _containers.RepeatedCompositeFieldContainer[Array]
    cohort: Cohort
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    is_secure: bool
    def __init__(self, accumulate: _Optional[int] = ..., merge: _Optional[int] = ..., zero: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., cohort: _Optional[_Union[Cohort, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., is_secure: bool = ...) -> None: ...

class Read(_message.Message):
    __slots__ = ("awaited", "atoms")
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    ATOMS_FIELD_NUMBER: _ClassVar[int]
    awaited: _containers.RepeatedScalarFieldContainer[int]
    atoms: _containers.RepeatedCompositeFieldContainer[Input.Held]
    def __init__(self, awaited: _Optional[_Iterable[int]] = ..., atoms: _Optional[_Iterable[_Union[Input.Held, _Mapping]]] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("name", "fingerprint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: bytes
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[bytes] = ...) -> None: ...

class Derive(_message.Message):
    __slots__ = ("dataset", "map", "filter", "keep")
    class Keep(_message.Message):
        __slots__ = ("rows", "clients")
        ROWS_FIELD_NUMBER: _ClassVar[int]
        CLIENTS_FIELD_NUMBER: _ClassVar[int]
        rows: Array
        clients: Array
        def __init__(self, rows: _Optional[_Union[Array, _Mapping]] = ..., clients: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...
    DATASET_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    dataset: int
    map: int
    filter: int
    keep: Derive.Keep
    def __init__(self, dataset: _Optional[int] = ..., map: _Optional[int] = ..., filter: _Optional[int] = ..., keep: _Optional[_Union[Derive.Keep, _Mapping]] = ...) -> None: ...

class Store(_message.Message):
    __slots__ = ("like", "keys", "cohort", "earlier", "inputs", "saved")
    LIKE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COHORT_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    like: _containers.RepeatedScalarFieldContainer[int]
    keys: Array
    cohort: Cohort
    earlier: int
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    saved: Version
    def __init__(self, like: _Optional[_Iterable[int]] = ..., keys: _Optional[_Union[Array, _Mapping]] = ..., cohort: _Optional[_Union[Cohort, _Mapping]] = ..., earlier: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., saved: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("run", "name")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    run: str
    name: str
    def __init__(self, run: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class Versions(_message.Message):
    __slots__ = ("run", "names")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    run: str
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Save(_message.Message):
    __slots__ = ("store", "version")
    STORE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    store: int
    version: Version
    def __init__(self, store: _Optional[int] = ..., version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("request", "ids", "warnings", "failure", "description", "status")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    request: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    failure: Failure
    description: Description
    status: Status
    def __init__(self, request: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ..., warnings: _Optional[_Iterable[str]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., description: _Optional[_Union[Description, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FAILED: _ClassVar[Failure.Kind]
        REFUSED: _ClassVar[Failure.Kind]
        DATA: _ClassVar[Failure.Kind]
        UNAVAILABLE: _ClassVar[Failure.Kind]
        NO_SUCH_DATASET: _ClassVar[Failure.Kind]
    FAILED: Failure.Kind
    REFUSED: Failure.Kind
    DATA: Failure.Kind
    UNAVAILABLE: Failure.Kind
    NO_SUCH_DATASET: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    message: str
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("columns", "fingerprint", "schema")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    fingerprint: bytes
    schema: str
    def __init__(self, columns: _Optional[_Iterable[str]] = ..., fingerprint: _Optional[bytes] = ..., schema: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("live_ids", "compilations", "connections", "held_bytes", "resident_bytes", "devices", "datasets", "children")
    LIVE_IDS_FIELD_NUMBER: _ClassVar[int]
    COMPILATIONS_FIELD_NUMBER: _ClassVar[int]
    CONNECTIONS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    live_ids: int
    compilations: int
    connections: int
    held_bytes: int
    resident_bytes: int
    devices: _containers.RepeatedScalarFieldContainer[str]
    datasets: _containers.RepeatedScalarFieldContainer[str]
    children: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, live_ids: _Optional[int] = ..., compilations: _Optional[int] = ..., connections: _Optional[int] = ..., held_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., devices: _Optional[_Iterable[str]] = ..., datasets: _Optional[_Iterable[str]] = ..., children: _Optional[_Iterable[str]] = ...) -> None: ...
