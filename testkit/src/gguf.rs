//! Writes small GGUF files, sound or not.

/// Builds a GGUF file with the default alignment.
#[derive(Default)]
pub struct GgufWriter {
    keys: (u64, Vec<u8>),
    tensors: (u64, Vec<u8>),
    data: Vec<u8>,
}

fn put_string(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

impl GgufWriter {
    /// Adds a key whose value has GGUF type `kind` and is already encoded.
    pub fn raw(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.0 += 1;
        put_string(&mut self.keys.1, key);
        self.keys.1.extend(kind.to_le_bytes());
        self.keys.1.extend(value);
        self
    }

    /// Adds a 32-bit unsigned value.
    pub fn number(self, key: &str, value: u32) -> Self {
        self.raw(key, 4, &value.to_le_bytes())
    }

    /// Adds a string value.
    pub fn string(self, key: &str, value: &str) -> Self {
        let mut bytes = Vec::new();
        put_string(&mut bytes, value);
        self.raw(key, 8, &bytes)
    }

    /// Adds a tensor of ggml type `kind`, with its shape in row-major order.
    pub fn tensor(mut self, name: &str, kind: u32, shape: &[u64], data: &[u8]) -> Self {
        let (count, info) = &mut self.tensors;
        *count += 1;
        put_string(info, name);
        info.extend((shape.len() as u32).to_le_bytes());
        info.extend(shape.iter().rev().flat_map(|len| len.to_le_bytes()));
        info.extend(kind.to_le_bytes());
        self.data.resize(self.data.len().next_multiple_of(32), 0);
        info.extend((self.data.len() as u64).to_le_bytes());
        self.data.extend(data);
        self
    }

    /// The file's bytes.
    pub fn finish(self, version: u32) -> Vec<u8> {
        let counts = [self.tensors.0.to_le_bytes(), self.keys.0.to_le_bytes()];
        let mut bytes =
            [b"GGUF", &version.to_le_bytes(), counts.as_flattened(), &self.keys.1, &self.tensors.1]
                .concat();
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        bytes.extend(self.data);
        bytes
    }
}
