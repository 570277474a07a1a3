"""Writes tests/fixtures/by-tensorflow.zip. It needs tensorflow-cpu 2.22.0, and not fmtbench."""

import tempfile
from pathlib import Path

import tensorflow as tf
from fixture_samples import publish, sample


def example(number, raw):
    values = sample(number)
    message = tf.train.Example()
    features = message.features.feature
    if raw:
        features["image_raw"].bytes_list.value.append(values["image"].tobytes())
        for name, length in zip(("height", "width"), values["image"].shape, strict=False):
            features[name].int64_list.value.append(length)
    else:
        features["image/encoded"].bytes_list.value.append(tf.io.encode_png(values["image"]).numpy())
    features["image/class/label"].int64_list.value.append(values["label"])
    features["box"].float_list.value.extend(values["box"])
    features["ids"].int64_list.value.extend(values["ids"])
    return message.SerializeToString()


with tempfile.TemporaryDirectory() as folder:
    for name in ("png", "raw", "gzip"):
        Path(folder, name).mkdir()
        for shard in range(2):
            path = f"{folder}/{name}/train-{shard:05d}-of-00002"
            with tf.io.TFRecordWriter(path, "GZIP" if name == "gzip" else "") as writer:
                for number in range(3 * shard, 3 * shard + 3):
                    writer.write(example(number, raw=name == "raw"))
    publish(folder, "by-tensorflow")
