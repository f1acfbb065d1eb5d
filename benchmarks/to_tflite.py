"""Writes ResNet-18 in float and in int8 beside its arrays, by TensorFlow's converter: to_tflite.py ARRAYS.npz.

The arrays are PyTorch's weights, and `samples` to calibrate with.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

arrays = np.load(sys.argv[1])


def loaded(layer, x, *weights):
    y = layer(x)
    layer.set_weights(weights)
    return y


def normed_conv(x, conv, norm, stride):
    filters = arrays[f"{conv}.weight"].transpose(2, 3, 1, 0)
    size, padding = len(filters), "same" if stride == 1 else "valid"
    if stride > 1 and size > 1:
        x = layers.ZeroPadding2D(size // 2)(x)
    x = loaded(layers.Conv2D(filters.shape[-1], size, stride, padding, use_bias=False), x, filters)
    parts = (arrays[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var"))
    return loaded(layers.BatchNormalization(epsilon=1e-5), x, *parts)


image = keras.Input((224, 224, 3), name="image")
x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(layers.ReLU()(normed_conv(image, "conv1", "bn1", 2))))
for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
    shrinks = f"{block}.downsample.0.weight" in arrays
    y = layers.ReLU()(normed_conv(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
    y = normed_conv(y, f"{block}.conv2", f"{block}.bn2", 1)
    x = layers.ReLU()(y + (normed_conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x))
logits = loaded(layers.Dense(1000), layers.GlobalAveragePooling2D()(x), arrays["fc.weight"].T, arrays["fc.bias"])

converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(image, logits))
Path(sys.argv[1]).with_name("resnet18_float.tflite").write_bytes(converter.convert())

converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([sample] for sample in arrays["samples"])
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
converter.inference_input_type = converter.inference_output_type = tf.int8
Path(sys.argv[1]).with_name("resnet18_int8.tflite").write_bytes(converter.convert())
