"""Both directions with real TensorFlow. `make interop` builds the environment."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import fmtbench

pytestmark = pytest.mark.filterwarnings("ignore:.*have no byte ranges")


@pytest.mark.parametrize("encoding", ["raw", "png"])
def test_tensorflow_reads_ours(samples, tmp_path, encoding):
    fmtbench.convert(
        samples, tmp_path, formats="tfrecord", encoding=encoding, shards=3, keep_order=True
    )
    strings = dict.fromkeys(
        ["image", "mask", "ids", "weight"], tf.io.FixedLenFeature([], tf.string)
    )
    integers = dict.fromkeys(["label", "small"], tf.io.FixedLenFeature([], tf.int64))
    features = strings | integers | {"box": tf.io.FixedLenFeature([4], tf.float32)}
    records = tf.data.TFRecordDataset(sorted(map(str, tmp_path.glob("tfrecord/*.tfrecord"))))
    examples = records.map(lambda record: tf.io.parse_single_example(record, features))
    for example, sample in zip(examples, samples, strict=True):
        for name, expected in sample.items():
            value = example[name]
            if name in ("image", "mask") and encoding == "png":
                value = tf.io.decode_png(value)
            elif name in strings:
                value = tf.io.decode_raw(value, np.asarray(expected).dtype)
            assert np.array_equal(np.ravel(value), np.ravel(expected))


def feature(value):
    if isinstance(value, bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
    if np.asarray(value).dtype.kind == "f":
        return tf.train.Feature(float_list=tf.train.FloatList(value=np.ravel(value)))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=np.ravel(value)))


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("reader", ["direct", "library"])
@pytest.mark.parametrize("raw", [False, True])
def test_we_read_tensorflows(samples, tmp_path, compression, reader, raw):
    for shard in range(3):
        with tf.io.TFRecordWriter(f"{tmp_path}/train-{shard}-of-3", compression) as writer:
            for sample in samples[50 * shard : 50 * shard + 50]:
                values = {name: sample[name] for name in ("box", "ids")}
                values |= {"image/class/label": sample["label"], "height": 200, "width": 180}
                image = (
                    sample["image"].tobytes() if raw else tf.io.encode_png(sample["image"]).numpy()
                )
                values["image_raw" if raw else "image/encoded"] = image
                features = tf.train.Features(feature={n: feature(v) for n, v in values.items()})
                writer.write(tf.train.Example(features=features).SerializeToString())
    dataset = fmtbench.open(tmp_path, reader)
    assert dataset.reader == ("library" if compression else reader)
    for found, sample in zip(dataset, samples, strict=True):
        assert np.array_equal(found["image"].permute(1, 2, 0), sample["image"])
        assert all(np.array_equal(found[name], sample[name]) for name in ("label", "box", "ids"))


@pytest.fixture(scope="module")
def datum():
    """Caffe's message, in the protobuf library that Caffe uses."""
    kinds = descriptor_pb2.FieldDescriptorProto
    types = dict.fromkeys(["channels", "height", "width"], kinds.TYPE_INT32)
    types |= {"data": kinds.TYPE_BYTES, "label": kinds.TYPE_INT32}
    types |= {"float_data": kinds.TYPE_FLOAT, "encoded": kinds.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    message = file.message_type.add(name="Datum")
    for number, (name, kind) in enumerate(types.items(), 1):
        label = kinds.LABEL_REPEATED if name == "float_data" else kinds.LABEL_OPTIONAL
        message.field.add(name=name, number=number, type=kind, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


@pytest.mark.parametrize("encoding", ["raw", "png"])
def test_protobuf_reads_our_datums(samples, datum, tmp_path, encoding):
    import lmdb

    pairs = [(sample["image"], sample["label"]) for sample in samples]
    fmtbench.convert(pairs, tmp_path, formats="caffe", encoding=encoding, shards=1, keep_order=True)
    with lmdb.open(f"{tmp_path}/caffe/shard-00000.lmdb", readonly=True) as db, db.begin() as txn:
        for (_, value), (image, label) in zip(txn.cursor(), pairs, strict=True):
            record = datum.FromString(value)
            if record.encoded:
                found = tf.io.decode_png(record.data)
            else:
                shape = (record.channels, record.height, record.width)
                found = np.frombuffer(record.data, np.uint8).reshape(shape)[::-1].transpose(1, 2, 0)
            assert (record.label, record.encoded) == (label, encoding == "png")
            assert np.array_equal(found, image)


def test_we_read_protobufs_datums_of_floats(datum, tmp_path):
    import lmdb

    floats = np.random.default_rng(0).random((5, 2, 6, 7), dtype=np.float32)
    with lmdb.open(str(tmp_path)) as db, db.begin(write=True) as txn:
        for row, planes in enumerate(floats):
            record = datum(channels=2, height=6, width=7, label=-row, float_data=planes.ravel())
            txn.put(b"%08d" % row, record.SerializeToString())
    dataset = fmtbench.open(tmp_path)
    assert np.array_equal([sample["image"] for sample in dataset], floats)
    assert dataset.labels.tolist() == [0, -1, -2, -3, -4]
