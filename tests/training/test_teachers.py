"""A loop pairs a teacher's parameters with its student's by position, also under a pipeline that was asked for."""

import copy

import pytest
import torch
from torch import nn

import shardplan
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan, whole_tensors

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def encoder():
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(2)))


class MeanTeacher(nn.Module):
    """As in data2vec, the teacher is a copy of only a part of the student."""

    def __init__(self, is_frozen):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.ModuleDict({"stem": nn.Linear(6, 6), "blocks": encoder()})
        self.teacher = copy.deepcopy(self.student.blocks).requires_grad_(not is_frozen)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x + 1)
        return (self.student.blocks(self.student.stem(x)) - target).square().mean()


def in_place(teacher, student):
    for old, new in zip(teacher, student, strict=False):
        old.mul_(0.9).add_(new, alpha=0.1)


def through_data(teacher, student):
    for old, new in zip(teacher, student, strict=False):
        old.data = old.data * 0.9 + new.data * 0.1


def on_lists(teacher, student):
    torch._foreach_lerp_(list(teacher), list(student), 0.1)


def train(model, update):
    optimizer = torch.optim.SGD([{"params": model.student.parameters()}], lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).backward()
        optimizer.step()
        with torch.no_grad():
            update(model.teacher.parameters(), model.student.blocks.parameters())
    return model


def follow(plan, is_frozen):
    for update in (in_place, through_data, on_lists):
        plain = train(MeanTeacher(is_frozen), update)
        model = train(shardplan.parallelize(MeanTeacher(is_frozen), plan), update)
        torch.testing.assert_close(whole_tensors(model), dict(plain.named_parameters()), msg=update.__name__)
        assert_gradients_match(model, plain, label=update.__name__)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_moving_average_across_stages_is_that_of_one_process(is_frozen):
    plan = recipe_plan(shardplan.capture(MeanTeacher(is_frozen), (X,)), "pp=2", precision="fp32")
    on_ranks(follow, 2, plan, is_frozen)


class Student(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(6, 6, bias=frozen == "alike"), encoder()
        self.head, self.norm = nn.Linear(6, 3), nn.BatchNorm1d(3)
        self.head.requires_grad_(frozen == "nothing")
        self.stem.requires_grad_(frozen != "alike")
        self.norm.requires_grad_(frozen == "nothing")

    def forward(self, x):
        return self.norm(self.head(self.blocks(self.stem(x)))).sin().mean()


def average(model, copied):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).backward()
        optimizer.step()
        with torch.no_grad():
            in_place(copied.parameters(), model.parameters())
    return copied


def follow_copy(plan, frozen):
    plain = average(Student(frozen), Student(frozen).requires_grad_(False))
    model, copied = (
        shardplan.parallelize(each, plan) for each in (Student(frozen), Student(frozen).requires_grad_(False))
    )
    torch.testing.assert_close(whole_tensors(average(model, copied)), dict(plain.named_parameters()))
    assert (len(list(model.parameters())) == len(list(plain.parameters()))) == (frozen == "alike")
    if frozen == "alike":  # only one stage could update the statistics
        with pytest.raises(shardplan.InputError, match="Call the model itself"):
            model.norm(X[:, :3])


@pytest.mark.parametrize("frozen", ["nothing", "unlike", "alike"])
def test_a_frozen_copy_under_the_same_plan_lists_what_the_model_does(frozen):
    plan = recipe_plan(shardplan.capture(Student(frozen), (X,)), "pp=2", precision="fp32")
    on_ranks(follow_copy, 2, plan, frozen)
