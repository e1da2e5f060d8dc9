//! The embedded PTX, which the driver compiles module by module as each is first needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::CString;
use std::sync::Arc;

use blockdraft_quant::Format;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{result, sys};

use crate::CudaError;
use crate::device::Device;
use crate::error::Attempt;

/// Each module's name and its PTX, in zstd.
const MODULES: &[(&str, &[u8])] = include!("../generated/modules.rs");

mod overlap;

/// A kernel, by the name of its source file and its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    file: &'static str,
    pub(crate) name: &'static str,
    format: Option<Format>,
}

impl Kernel {
    pub(crate) const fn new(file: &'static str, name: &'static str) -> Kernel {
        Kernel { file, name, format: None }
    }

    /// One of the kernels that matmul.cu has for each format.
    pub(crate) const fn for_format(name: &'static str, format: Format) -> Kernel {
        Kernel { file: "matmul", name, format: Some(format) }
    }

    fn with_format(self, stem: &str) -> String {
        self.format.map_or(stem.to_owned(), |format| format!("{stem}_{format}"))
    }
}

struct Module {
    handle: sys::CUmodule,
    ptx: String,
}

pub(crate) struct Kernels {
    device: Arc<Device>,
    modules: HashMap<String, Module>,
    /// Each kernel's handle, and the size of its arguments.
    functions: HashMap<Kernel, (usize, usize)>,
}

// SAFETY: modules belong to the device's context, which is bound before each use.
unsafe impl Send for Kernels {}

impl Kernels {
    pub(crate) fn new(device: &Arc<Device>) -> Kernels {
        Kernels { device: device.clone(), modules: HashMap::new(), functions: HashMap::new() }
    }

    /// The handle of a kernel, which must take `args_size` bytes of arguments.
    pub(crate) fn function(
        &mut self,
        kernel: Kernel,
        args_size: usize,
    ) -> Result<usize, CudaError> {
        let (handle, size) = match self.functions.get(&kernel) {
            Some(&found) => found,
            None => self.load_function(kernel)?,
        };
        assert_eq!(args_size, size, "the arguments of {}", kernel.name);
        Ok(handle)
    }

    fn load_function(&mut self, kernel: Kernel) -> Result<(usize, usize), CudaError> {
        let (module, name) = (kernel.with_format(kernel.file), kernel.with_format(kernel.name));
        self.device.bind()?;
        if !self.modules.contains_key(&module) {
            let found = MODULES.iter().find(|entry| entry.0 == module);
            let (_, packed) =
                found.unwrap_or_else(|| panic!("no module {module}: run `cargo xtask ptx`"));
            let decoder = ruzstd::decoding::StreamingDecoder::new(*packed).expect("embedded zstd");
            self.load_module(&module, std::io::read_to_string(decoder).expect("PTX is text"))?;
        }
        let Module { handle, ptx } = &self.modules[&module];
        let declared =
            ptx.split_once(&format!("{name}_param_0[")).and_then(|(_, rest)| rest.split_once(']'));
        let size = declared.and_then(|(size, _)| size.parse().ok()).unwrap_or(0);
        let (name, shared) =
            (CString::new(name).expect("no NUL"), self.device.card.shared_bytes as i32);
        // SAFETY: the module stays loaded until `self` is dropped, and the function is one of its own.
        let function = unsafe {
            let function = result::module::get_function(*handle, name).to("find a kernel")?;
            sys::cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared,
            )
            .to("allow a kernel its shared memory")?;
            function.expose_provenance()
        };
        self.functions.insert(kernel, (function, size));
        Ok((function, size))
    }

    pub(crate) fn load_module(&mut self, name: &str, ptx: String) -> Result<(), CudaError> {
        let ptx = if self.device.card.overlaps_launches { overlap::enable(&ptx) } else { ptx };
        if let Entry::Vacant(entry) = self.modules.entry(name.to_owned()) {
            let text = CString::new(ptx.as_str()).expect("PTX has no NUL");
            // SAFETY: `text` ends in a NUL, and the driver copies it.
            let handle = unsafe { result::module::load_data(text.as_ptr().cast()) }
                .to("compile a kernel")?;
            entry.insert(Module { handle, ptx });
        }
        Ok(())
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        if self.device.bind().is_ok() {
            for module in self.modules.values() {
                // SAFETY: the queue has dropped its graphs, and waits for whatever it starts.
                let _ = unsafe { result::module::unload(module.handle) };
            }
        }
    }
}
