"""Why something is kept, as the report words it. An operator's facts give further reasons."""

INPUT = "input"  # The program itself holds a value from outside, so it is not reported.
OVERWRITTEN = "inputs that were overwritten"
FOREIGN = "memory that NumPy or a foreign kernel may have written"
UNUSUAL = "sparse, nested or quantised tensors, opaque subclasses, and results of them"
EFFECTS = "results of compiled code or custom operators that communicate or have other effects"
COMPILED = "results of compiled code"
TORCH_FUNC = "tensors that torch.func saves"
LOOPS = "results of checkpointed loops"
WITHOUT_GRAD = "results made without grad while nothing was saved"
BUFFER = "buffers that are filled across blocks, and the parts of them that were read"
GATHERED = "stacks of results from earlier blocks"
REASSIGNED = "tensors whose .data was assigned after they were saved"
OUTER_HOOKS = "tensors that the saved-tensor hooks around the region have taken"
ASKED = "results that keep= names"
SMALLER = "tensors that take less than the inputs that their replay would need"
RELEASED = "inputs that the program has let go of"
ON_CONTEXT = "tensors that a custom Function keeps on ctx"
TANGENTS = "forward-mode tangents"

USUAL_REMEDY = "Wrap the code that makes them in checkpointing.checkpoint, which runs it again."
REMEDIES = {ON_CONTEXT: "Pass them to ctx.save_for_backward, and they are dropped like the others."}
