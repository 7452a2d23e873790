"""What keeps Winograd and the FFT from changing an answer: the parts that both of them use."""
