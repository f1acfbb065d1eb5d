"""Writes the .tflite files beside it, as TensorFlow's converter saves them. Only this needs `tensorflow`."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
image = keras.Input((8, 8, 8), name="image")
x = keras.layers.Conv2D(16, 3, padding="same", activation="relu", bias_initializer="random_normal", name="stem")(image)
x = keras.layers.DepthwiseConv2D(3, strides=2, activation="relu6", name="depthwise")(x)
network = keras.Model(image, keras.layers.Dense(10, name="head")(keras.layers.Flatten()(x)))

converter = tf.lite.TFLiteConverter.from_keras_model(network)
Path(__file__).with_name("float.tflite").write_bytes(converter.convert())

samples = np.random.default_rng(0).standard_normal((16, 1, 8, 8, 8), np.float32)
converter.optimizations = [tf.lite.Optimize.DEFAULT]
converter.representative_dataset = lambda: ([sample] for sample in samples)
converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
converter.inference_input_type = converter.inference_output_type = tf.int8
Path(__file__).with_name("int8.tflite").write_bytes(converter.convert())
