"""TensorFlow and PyTorch in one pool."""

import tensorflow as tf
import torch

import unipool

unipool.install()

images = tf.image.resize(tf.random.uniform((64, 512, 512, 3)), (224, 224))
batch = torch.from_dlpack(tf.experimental.dlpack.to_dlpack(images)).permute(0, 3, 1, 2)
torch.nn.Conv2d(3, 16, 3).cuda()(batch).mean().backward()
print(unipool.stats())
