"""Generated ops: their source, inputs, reference answers and cost."""
