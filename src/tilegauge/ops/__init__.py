"""The things that can be measured: their source, inputs, reference answers and cost."""
