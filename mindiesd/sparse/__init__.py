"""The RainFusion 2.0 algorithm: token order, block selection and `sparse_attention`."""
