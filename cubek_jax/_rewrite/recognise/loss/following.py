"""Follows a head's logits forward, until all that is left of them is a loss and a logsumexp."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cubek_jax._core import FLOATS, letters
from cubek_jax._rewrite.graph import Atom, Equation, has_fixed_shape, is_variable
from cubek_jax._rewrite.recognise.loss import labels
from cubek_jax._rewrite.recognise.loss.forms import LOGITS, Form, Move, Pick, Shift
from cubek_jax._rewrite.recognise.loss.head import Head
from cubek_jax._rewrite.recognise.reasons import NotFusedError
from cubek_jax._rewrite.recognise.values import CAST, Trail, Value, labelled

_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "copy", "reshard", "pvary", CAST}
_MARKS = {"name", "sharding_constraint"}  # These are dropped only with the arrays that they mark.
_MORE = "more is taken from its logits than a logsumexp and the logit of a label"


class Result(NamedTuple):
    """The rest of the program reads this array. It is `form` in `shape`, summed over `axes`."""

    atom: Atom
    form: Form
    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Loss:
    """Describes equations that one call of cross-entropy can replace."""

    pick: Pick
    results: tuple[Result, ...]
    equations: tuple[Equation, ...]


def follow(trail: Trail, head: Head) -> Loss:
    """Raises `NotFusedError` if anything needs more of the logits than their cross-entropy."""
    forms = {head.dot.outvars[0]: Form(head, {LOGITS: 1}, head.axis)}
    replaced, totals = {head.dot: None}, []
    for equation in trail.graph.equations:
        read = [forms.get(x) if is_variable(x) else None for x in equation.invars]
        if not any(read):
            continue
        step = _Step(trail, equation, read)
        if total := step.total():
            totals.append(total)
        elif form := step.form() or step.shift():
            forms[equation.outvars[0]] = form
        elif all(x.is_computable for x in read if x):
            continue
        elif all(x.axis is None for x in read if x):
            raise NotFusedError(_MORE)
        else:
            raise NotFusedError(f"its logits are needed by {_name(equation)}")
        replaced[equation] = None
    kept = [x for x in forms if any(y not in replaced for y in trail.graph.readers(x))]
    if any(forms[x].axis is not None for x in kept):
        raise NotFusedError("its logits are returned")
    if not all(forms[x].is_computable for x in kept):
        raise NotFusedError(_MORE)
    results = (*(Result(x, forms[x], x.aval.shape) for x in kept), *totals)
    picks = list({x: None for each in results for x in each.form.terms if isinstance(x, Pick)})
    if len(picks) != 1:
        raise NotFusedError(f"it picks {len(picks)} labels for each token, and not one")
    (pick,) = picks
    for x in results:
        if x.form.head != pick.head or x.form.moves[: len(pick.moves)] != pick.moves:
            raise NotFusedError("it needs a logsumexp of other logits than those with labels")
    pick.head.require_foldable(math.prod(pick.labels.shape))
    return Loss(pick, results, tuple(replaced))


def _name(equation: Equation) -> str:
    name = equation.primitive.name
    return equation.params["name"] if name == "jit" else name


@dataclass(frozen=True)
class _Step:
    """Works out the form of one equation's result, from those of its operands."""

    trail: Trail
    equation: Equation
    read: list[Form | None]

    def form(self) -> Form | None:
        equation, name, first = self.equation, self.equation.primitive.name, self.read[0]
        if not self._is_simple or equation.outvars[0].aval.dtype.name not in FLOATS:
            return None
        if name in ("add", "sub") and all(self.read):
            return self._joined(self.read[0], self.read[1], 1 if name == "add" else -1)
        if sum(map(bool, self.read)) > 1:
            return None
        if name in ("add", "sub", "mul", "div", "select_n"):
            return self._with_operand(name)
        return first and (self._viewed(first, name) or self._applied(first, name))

    def shift(self) -> Form | None:
        """Gives a symbol of its own to a row's maximum, and to whatever is made of one."""
        forms = [(x, form) for x, form in zip(self.equation.invars, self.read, strict=True) if form]
        if not self._is_simple or all(form.is_computable for _, form in forms):
            return None
        (operand, form), (result,) = forms[0], self.equation.outvars
        if self.equation.primitive.name == "reduce_max":
            is_per_token = tuple(self.equation.params["axes"]) == (form.axis,)
        else:
            is_narrow = all(x.axis is None for _, x in forms)
            is_per_token = is_narrow and result.aval.shape == operand.aval.shape
        shift = Shift(self.equation.primitive.name == "stop_gradient")
        return Form(form.head, {shift: 1}, None, form.moves) if is_per_token else None

    def total(self) -> Result | None:
        """Describes a sum of one-hot products that runs over tokens as well as the vocabulary."""
        form, axes = self.read[0], self.equation.params.get("axes", ())
        if not (self.equation.primitive.name == "reduce_sum" and form and form.only_at):
            return None
        if form.axis is None or form.axis not in axes or len(axes) == 1:
            return None
        others = tuple(x - (x > form.axis) for x in axes if x != form.axis)
        shape, picked = _without(self._shape, form.axis), form.summed()
        return Result(self.equation.outvars[0], picked, shape, others) if picked else None

    @property
    def _is_simple(self) -> bool:
        results = self.equation.outvars
        is_fixed = all(
            has_fixed_shape(x) and x.aval.size for x in (*self.equation.invars, *results)
        )
        return len(results) == 1 and is_fixed and not self.equation.effects

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.equation.invars[0].aval.shape

    @property
    def _result(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape

    def _labelled(self, atom: Atom) -> Value:
        return labelled(atom, letters(atom.aval.ndim))

    def _joined(self, a: Any, b: Any, sign: float) -> Form | None:
        """Adds two arrays. Neither may be broadcast, other than along the vocabulary."""
        if not (form := a.plus(b.times(sign))):
            return None
        atoms = *self.equation.invars, *self.equation.outvars
        tokens = {_without(x.aval.shape, form.axis) for x in atoms}
        return form if len(tokens) == 1 or set(map(math.prod, tokens)) == {1} else None

    def _with_operand(self, name: str) -> Form | None:
        """Reads a scale, a bias, or a product with a one-hot array."""
        at, form = next((at, x) for at, x in enumerate(self.read) if x)
        operands = list(map(self._labelled, self.equation.invars))
        logits = operands.pop(at)
        if form.axis is None or not form.is_sum or logits.shape != self._result:
            return None
        number, head = self.trail.constant(operands[-1]), None
        is_where = (name, at, number) == ("select_n", 2, 0) and operands[0].dtype == bool
        keeps_one = name == "mul" or is_where
        if keeps_one and (found := labels.one_hot(self.trail, operands[0], logits, form.axis)):
            return replace(form.times(found[1]), only_at=found[0])
        if number and (name == "mul" or (name, at) == ("div", 0)):
            head = form.head.scaled(number if name == "mul" else 1 / number)
        if name == "add" or (name, at) == ("sub", 0):
            bias = self.trail.source(operands[0])
            is_per_word = bias.letters == {logits.axes[form.axis]}
            head = form.head.biased(bias, 1 if name == "add" else -1) if is_per_word else None
        return replace(form, head=head) if head and form.is_logits else None

    def _applied(self, form: Form, name: str) -> Form | None:
        if name == "neg" and not form.is_exp:
            return form.times(-1)
        if name in ("log", "abs") and form.is_exp:
            return replace(form, is_exp=name == "abs")
        if form.axis is None:
            return None
        if name == "exp" and form.is_sum:
            return replace(form, is_exp=True)
        if name == "tanh" and form.is_logits and (head := form.head.capped()):
            return replace(form, head=head)
        if name == "reduce_sum" and tuple(self.equation.params["axes"]) == (form.axis,):
            return form.summed()
        if name in ("gather", "dynamic_slice"):
            logits = self._labelled(self.equation.invars[0])
            picked = labels.gathered(self.trail, self.equation, logits, form.axis)
            return form.at(picked) if picked else None
        return None

    def _viewed(self, form: Form, name: str) -> Form | None:
        if form.only_at:  # Its labels were named for this shape.
            return form if name == CAST else None
        if name in ("transpose", "slice"):
            return self._transposed(form) if name == "transpose" else self._sliced(form)
        if not self._keeps_the_order(form, name):
            return None
        is_broadcast = math.prod(self._result) != math.prod(self._shape)
        return self._repeated(form) if is_broadcast else self._reshaped(form)

    def _tokens(self, form: Form) -> list[int]:
        """Lists the operand's axes that count tokens."""
        return [at for at, n in enumerate(self._shape) if at != form.axis and n != 1]

    def _transposed(self, form: Form) -> Form:
        order, tokens = list(self.equation.params["permutation"]), self._tokens(form)
        ranks = tuple(tokens.index(x) for x in order if x in tokens)
        move = Move(tuple(self._shape[x] for x in tokens), order=ranks)
        moves = form.moves if ranks == tuple(sorted(ranks)) else (*form.moves, move)
        return replace(
            form, axis=None if form.axis is None else order.index(form.axis), moves=moves
        )

    def _sliced(self, form: Form) -> Form | None:
        params, shape, tokens = self.equation.params, self._shape, self._tokens(form)
        if form.axis is not None and self._result[form.axis] != shape[form.axis]:
            return None
        strides = params["strides"] or [1] * len(shape)
        spans = list(zip(params["start_indices"], params["limit_indices"], strides, strict=True))
        move = Move(tuple(shape[x] for x in tokens), tuple(spans[x] for x in tokens))
        return form if self._result == shape else replace(form, moves=(*form.moves, move))

    def _reshaped(self, form: Form) -> Form | None:
        if form.axis is None:
            return form
        place = self._shape[form.axis], math.prod(self._shape[: form.axis])
        places = [(n, math.prod(self._result[:at])) for at, n in enumerate(self._result)]
        return replace(form, axis=places.index(place)) if place in places else None

    def _repeated(self, form: Form) -> Form | None:
        """A number for each token may be broadcast along the vocabulary."""
        pairs = zip(self.equation.params["broadcast_dimensions"], self._shape, strict=True)
        own = {at for at, n in pairs if n != 1}
        added = {at: n for at, n in enumerate(self._result) if at not in own and n != 1}
        is_wide = form.axis is None and [*added.values()] == [form.head.vocabulary]
        return replace(form, axis=min(added)) if is_wide else None

    def _keeps_the_order(self, form: Form, name: str) -> bool:
        params, result = self.equation.params, self.equation.outvars[0].aval
        if name == "gather":  # `take(x, 0, axis)` drops an axis of size 1.
            is_whole = tuple(params["slice_sizes"]) == self._shape
            index = self.trail.constant(self._labelled(self.equation.invars[1]))
            return is_whole and index == 0 and result.size == math.prod(self._shape)
        order = list(params.get("broadcast_dimensions", ()))
        is_permuted = order != sorted(order) or (name == "reshape" and params["dimensions"])
        return (name in _RESHAPES and not is_permuted) or (
            name in _MARKS and not form.is_computable
        )


def _without(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    return tuple(n for at, n in enumerate(shape) if at != axis)
